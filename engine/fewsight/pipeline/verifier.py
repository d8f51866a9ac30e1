"""The public API for pair verification."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewsight.classification.fusion import scale_fused_embeddings
from fewsight.config.model import ModelConfig
from fewsight.core.errors import BadFrame
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.gallery.embedding import embed_reference_images
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.io import read_image
from fewsight.inference.embedder import Embedder

ImageSource = UInt8Array | str | Path  # A BGR array or a file.


def embed_fused_images(embedder: Embedder, images: Sequence[DecodedImage]) -> Float32Array:
    """Return the embeddings of whole images, joined with the refiner's if there is one. Shape (n, d)."""
    embeddings = embedder.embed_images(images)
    if embedder.refiner is None:
        return embeddings
    joined = np.hstack([embeddings, embedder.refiner.embed_images(images)])
    return scale_fused_embeddings(joined, embedder.embedding_dim)


class Verifier:
    """Estimates whether two images show the same class.

    It uses a trained model's similarity head. With any other model, each image is a one-shot gallery for the other.

    Args:
        model: A preset or an ONNX file. None is the default preset.
    """

    def __init__(self, model: str | Path | ModelConfig | None = None) -> None:
        self.embedder = Embedder(model if isinstance(model, ModelConfig) else ModelConfig(model or "default"))

    def probability(self, a: ImageSource, b: ImageSource) -> float:
        """Return the probability, under an even prior, that two paths or BGR arrays show the same class.

        Raises:
            BadFrame: An image cannot be read.
        """
        return self.probabilities(a, [b])[0]

    def probabilities(self, photo: ImageSource, others: Sequence[ImageSource]) -> list[float]:
        """Return `probability(photo, other)` for each of `others`. Their argmax is a one-shot classification."""
        embeddings = np.concatenate(
            [embed_fused_images(self.embedder, [self._read(source)]) for source in (photo, *others)]
        )
        return self.compare_embeddings(embeddings[[0] * len(others)], embeddings[1:]).tolist()

    def compare_embeddings(self, first: Float32Array, second: Float32Array) -> Float32Array:
        """Return the probability for each pair of rows of two arrays from `Recognizer.embed`, of shape (n, d)."""
        if self.embedder.head:
            return np.exp(-np.logaddexp(0, -self.embedder.head.compute_logits(first, second)))
        # Imported here because a head needs no Numba, which is slow to import.
        from fewsight.classification.calibrator import CalibratorWeights
        from fewsight.classification.classifier import OpenSetClassifier

        references, calibrator = embed_reference_images(self.embedder), CalibratorWeights.load()
        refiner_offset = 0
        if self.embedder.refiner and first.shape[1] > self.embedder.embedding_dim:
            refiner_offset = self.embedder.embedding_dim
            joined = np.hstack([references, embed_reference_images(self.embedder.refiner)])
            references = scale_fused_embeddings(joined, refiner_offset)

        def compute_unknown_score(support: Float32Array, query: Float32Array) -> float:
            classifier = OpenSetClassifier(
                {"same": support[None]}, references, calibrator, refiner_offset=refiner_offset
            )
            return classifier.classify_independently(query[None])[0].unknown

        pairs = zip(first, second, strict=True)
        scores = [(compute_unknown_score(a, b), compute_unknown_score(b, a)) for a, b in pairs]
        return 1 - np.array(scores, np.float32).reshape(-1, 2).mean(axis=1)

    def _read(self, source: ImageSource) -> DecodedImage:
        if not isinstance(source, str | Path):
            return DecodedImage.from_bgr(source)
        try:
            return read_image(source, self.embedder.max_input_size)
        except BadFrame as error:
            raise BadFrame(f"{source}: {error}") from error
