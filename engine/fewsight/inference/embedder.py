"""Compute embeddings of image crops."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fewsight.config.model import ModelConfig
from fewsight.core.errors import FewsightError
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.imaging.image import DecodedImage
from fewsight.inference.backends import create_backend
from fewsight.inference.backends.base import ImageBatch
from fewsight.inference.backends.cpu import CpuBackend
from fewsight.inference.head import SimilarityHead
from fewsight.inference.large_preset import REFINER_BACKBONE, get_refiner_file
from fewsight.inference.metadata import EMBEDDER_KIND, OUTPUT_NAME, ModelMetadata
from fewsight.inference.model_store import resolve_model_file
from fewsight.inference.presets import LARGE_PRESET, PRESET_NAMES
from fewsight.inference.runtime import read_model_metadata

_PROBE_BATCH_SIZE = 2

log = logging.getLogger(__name__)


class Embedder:
    """An embedding model, loaded on a device. Thread-safe.

    Args:
        model: The preset or ONNX file, and the device.
        threads: CPU threads for each backend call. Use 1 if several threads make calls.
        low_latency: Whether calls with `is_idle` may use several CPU cores, at the cost of a second session.

    Attributes:
        backend: Runs the model.
        input_size: (width, height) of a crop.
        embedding_dim: The length of an embedding.
        origin: The name of the backbone or file that the model was made from.
        head: The trained similarity head, if the model has one.
        path: The self-describing ONNX file.
        fingerprint: A digest of that file.
        refiner: A second, slower model with its own backend, such as SigLIP 2 in `large`, or None. The other
            attributes and the methods concern only the first model; the classifier fuses the embeddings of both.
        max_input_size: The (width, height) that an image must be decoded at to serve both models.

    Raises:
        FewsightError: The model is missing or invalid, or the requested device is unusable.
    """

    def __init__(self, model: ModelConfig, *, threads: int = 1, low_latency: bool = False) -> None:
        self.path, self.fingerprint = resolve_model_file(str(model.name), model.preprocessing)
        properties = read_model_metadata(self.path)
        metadata = ModelMetadata.from_metadata(properties)
        if metadata is None:
            raise FewsightError(
                f"{self.path} has no preprocessing metadata. Specify its normalization with --mean and --std "
                "(for ImageNet models: --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225)."
            )
        if metadata.kind != EMBEDDER_KIND:
            raise FewsightError(f"{self.path} has model kind {metadata.kind!r}, and is not an embedding model")
        self.origin = metadata.origin
        self.head = SimilarityHead.from_metadata(properties)
        self.input_size = (metadata.width, metadata.height)
        self.backend = create_backend(
            self.path, [OUTPUT_NAME], device=model.device, threads=threads, low_latency=low_latency
        )
        self._executor = ThreadPoolExecutor(self.backend.concurrency, "embed")
        # Presets are known to support batches, so they skip the cost of a second image.
        probe_size = 1 if model.name in PRESET_NAMES else min(_PROBE_BATCH_SIZE, self.backend.max_batch_size)
        self.embedding_dim = self._probe_embedding_dim(probe_size)
        if isinstance(self.backend, CpuBackend):
            self.backend.tune_batch_size(np.zeros_like(self.allocate_batch(1)))
        self.refiner = self._load_refiner(model, threads)
        refiner_width, refiner_height = (self.refiner or self).input_size
        self.max_input_size = (max(metadata.width, refiner_width), max(metadata.height, refiner_height))

    def _load_refiner(self, model: ModelConfig, threads: int) -> "Embedder | None":
        def load_file(path: Path, device: str) -> Embedder:
            # Without `low_latency`, whose second copy of the weights would take a daemon close to 1 GB.
            return Embedder(ModelConfig(path, device=device), threads=threads)

        if model.refiner:
            return load_file(model.refiner, model.device if self.backend.is_accelerated else "cpu")
        if model.name != LARGE_PRESET:
            return None
        if self.backend.is_accelerated:
            float_path = get_refiner_file(is_quantized=False)
            try:
                return load_file(float_path, "cuda")  # TensorRT lacks the graph's fused attention operator.
            except FewsightError as error:
                if model.device != "auto":
                    raise
                log.warning("%s runs on the CPU: %s", REFINER_BACKBONE, error.__cause__ or error)
        return load_file(get_refiner_file(is_quantized=True), "cpu")

    def _probe_embedding_dim(self, batch_size: int) -> int:
        """Run one batch. Many exported models declare a dynamic batch axis but only support one image."""
        remedy = "if it only supports one image at a time, export it with a fixed batch size of 1"
        try:
            embeddings = self.embed_batch(np.zeros_like(self.allocate_batch(batch_size)))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise FewsightError(f"the model fails on a batch of {batch_size}; {remedy}. {error}") from error
        if embeddings.ndim != 2 or len(embeddings) != batch_size or not embeddings.size:
            raise FewsightError(f"the model returns shape {embeddings.shape} for a batch of {batch_size}; {remedy}")
        return embeddings.shape[1]

    def allocate_batch(self, crop_count: int) -> UInt8Array:
        """Return an uninitialized array of shape (crop_count, height, width, 3)."""
        width, height = self.input_size
        return np.empty((crop_count, height, width, 3), np.uint8)

    def embed_batch(self, crops: ImageBatch, *, is_idle: bool = False) -> Float32Array:
        """Embed 1 to `backend.max_batch_size` RGB crops in one backend call. Returns shape (n, embedding_dim)."""
        return self.backend.run(crops, is_idle=is_idle)[OUTPUT_NAME]

    def embed(self, crops: ImageBatch) -> Float32Array:
        """Embed any number of RGB crops, in concurrent batches. Returns shape (n, embedding_dim)."""
        batch_size = self.backend.max_batch_size
        batches = [crops[start : start + batch_size] for start in range(0, len(crops), batch_size)]
        if not batches:
            return np.empty((0, self.embedding_dim), np.float32)
        map_batches = self._executor.map if min(len(batches), self.backend.concurrency) > 1 else map
        return np.concatenate(list(map_batches(self.embed_batch, batches)))

    def embed_images(self, images: Sequence[DecodedImage]) -> Float32Array:
        """Resize whole images to `input_size` and embed them. Returns shape (n, embedding_dim)."""
        batch_size = self.backend.max_batch_size
        embeddings = np.empty((len(images), self.embedding_dim), np.float32)
        crops = self.allocate_batch(min(batch_size, len(images)))
        for start in range(0, len(images), batch_size):
            batch_images = images[start : start + batch_size]
            for image, crop in zip(batch_images, crops, strict=False):
                image.crop_into(image.full_box, crop)
            embeddings[start : start + batch_size] = self.embed_batch(crops[: len(batch_images)])
        return embeddings
