"""The open-set classifier: from embeddings to calibrated class probabilities."""

from collections.abc import Mapping, Sequence

import numpy as np

from fewsight.classification.calibrator import CalibratorWeights
from fewsight.classification.fusion import scale_fused_embeddings
from fewsight.classification.kernels.jit import Kernel, subroutine
from fewsight.classification.kernels.linalg import ONE, ZERO, softmax_in_place
from fewsight.classification.query_window import (
    NO_SLOT,
    WINDOW_CAPACITY,
    QueryWindow,
    select_context,
    update_window,
    view_window,
)
from fewsight.classification.still_features import TOP_K, compare_with_gallery, get_thumbnail
from fewsight.classification.still_network import run_still_network
from fewsight.classification.stream_features import compute_features
from fewsight.classification.stream_network import run_stream_network
from fewsight.classification.support_set import SupportSet, create_support_set, normalize_similarity
from fewsight.core.prediction import UNKNOWN_LABEL, ClassProbabilities
from fewsight.core.typing import Float32Array, Int64Array, UInt8Array
from fewsight.imaging._ops import THUMBNAIL_SIZE

# One for each query, from `compute_thumbnail`. With None, or if all are empty, color is not compared.
Thumbnails = Sequence[UInt8Array] | UInt8Array | None

_MIN_SQUARED_NORM_PRODUCT = 1e-24
_MIN_PROBABILITY = np.float32(1e-30)
_THUMBNAIL_SHAPE = (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)
_NO_THUMBNAILS = np.empty((0, *_THUMBNAIL_SHAPE), np.uint8)


class OpenSetClassifier:
    """Classifies embeddings against one gallery, each in the context of its stream's `QueryWindow`.

    It is immutable. Threads may share it, provided that no two use the same window at once.

    Args:
        embeddings: The embeddings of each label, `_unknown` and `_empty` included, shape (image_count, d).
        references: The same model's embeddings of the reference images, shape (reference_count, d).
        calibrator: The weights of the calibrator.
        views: The embeddings of each label's rotated images, shape (image_count, view_count, d).
        thumbnails: Those of each label's images. With them, queries are also compared by color.
        refiner_offset: If not 0, all embeddings are a small model's and, from this column on, its refiner's.
    """

    def __init__(
        self,
        embeddings: Mapping[str, Float32Array],
        references: Float32Array,
        calibrator: CalibratorWeights,
        *,
        views: Mapping[str, Float32Array] | None = None,
        thumbnails: Mapping[str, UInt8Array] | None = None,
        refiner_offset: int = 0,
    ) -> None:
        labels = [label for label in embeddings if label != UNKNOWN_LABEL]
        self._labels, self._embedding_dim = np.array(labels, object), references.shape[1]
        self._calibrator, self._has_still_network = calibrator.copy(), calibrator.has_still_network
        self._refiner_offset = refiner_offset
        if not (labels and self._has_still_network):
            views = thumbnails = None
        if not labels:  # A placeholder defines the normalized similarity.
            labels, embeddings = [""], {**embeddings, "": references[:1]}
        class_sizes = [len(embeddings[label]) for label in labels]
        labels += [UNKNOWN_LABEL] * (UNKNOWN_LABEL in embeddings)
        images = np.concatenate([embeddings[label] for label in labels], dtype=np.float32)[:, None]
        if images.shape[2] != self._embedding_dim:
            raise ValueError(f"embeddings have {images.shape[2]} columns, and references {self._embedding_dim}")
        if views:
            images = np.hstack([images, np.concatenate([views[label] for label in labels], dtype=np.float32)])
        image_thumbnails = [row for label in labels for row in thumbnails[label]] if thumbnails else None
        self.support_set = create_support_set(
            self._scale_parts(np.ascontiguousarray(images)),
            class_sizes,
            _stack_thumbnails(image_thumbnails, len(images)),
            self._scale_parts(np.array(references, np.float32, order="C")),
        )
        self._top_k = min(TOP_K, len(class_sizes))
        self.classify_independently(references[:1])  # Compile or load the kernel now, and not at the first frame.

    def create_window(self, capacity: int = WINDOW_CAPACITY) -> QueryWindow:
        """Return an empty window for `capacity` objects, which only this classifier can use."""
        return QueryWindow(self.support_set, capacity)

    def classify(
        self,
        embeddings: Float32Array,
        windows: Sequence[QueryWindow],
        slots: Sequence[int],
        thumbnails: Thumbnails = None,
    ) -> tuple[list[ClassProbabilities], list[int]]:
        """Write each embedding to its window and classify it, in order, in one call without the GIL.

        The results do not depend on how the rows are divided into batches.

        Args:
            embeddings: Shape (n, d).
            windows: The window of each row. They may repeat.
            slots: The slot that each row's object last had in its window, or `NO_SLOT` for a new object.
            thumbnails: The thumbnail of each row's crop.

        Returns:
            The probabilities of each row, and its slot.

        Raises:
            ValueError: If the shapes do not match, a window is another classifier's, or a slot is not in use.
                In the last case, the rows before it have been written.
        """
        if len(windows) == len(embeddings) == len(slots) == 0:
            return [], []
        top_k_classes, probabilities, unknown_scores, assigned_slots = self._run_kernel(
            embeddings, windows, slots, thumbnails, uses_context=True
        )
        if not len(self._labels):
            return [ClassProbabilities({}, 1.0) for _ in windows], assigned_slots.tolist()
        by_label = map(dict, map(zip, self._labels.take(top_k_classes).tolist(), probabilities.tolist()))
        return list(map(ClassProbabilities, by_label, unknown_scores.tolist())), assigned_slots.tolist()

    def classify_independently(
        self, embeddings: Float32Array, thumbnails: Thumbnails = None
    ) -> list[ClassProbabilities]:
        """Classify each row of `embeddings`, of shape (n, d), as a single image with no context."""
        window = self.create_window(1)  # Each row evicts the one before it.
        return self.classify(embeddings, [window] * len(embeddings), [NO_SLOT] * len(embeddings), thumbnails)[0]

    def insert_query(self, window: QueryWindow, embedding: Float32Array, thumbnail: UInt8Array | None = None) -> int:
        """Write the `embedding` of a new object to `window` without classifying it, and return its slot."""
        thumbnails = None if thumbnail is None else [thumbnail]
        *_, slots = self._run_kernel(embedding[None], [window], [NO_SLOT], thumbnails, uses_context=False)
        return int(slots[0])

    def normalize_similarity(self, cosine: float) -> float:
        """Rescale `cosine`, so that it is 0 between the gallery's classes and 1 for identical images."""
        return normalize_similarity(cosine, self.support_set.inter_class_cosine)

    def compute_normalized_similarity(self, first_embedding: Float32Array, second_embedding: Float32Array) -> float:
        """Return the normalized cosine similarity of two embeddings of shape (d,)."""
        first, second = self._scale_parts(first_embedding), self._scale_parts(second_embedding)
        squared_norms = float(first.dot(first)) * float(second.dot(second))
        cosine = float(first.dot(second)) / max(squared_norms, _MIN_SQUARED_NORM_PRODUCT) ** 0.5
        return self.normalize_similarity(cosine)

    def _scale_parts(self, embeddings: Float32Array) -> Float32Array:
        return scale_fused_embeddings(embeddings, self._refiner_offset) if self._refiner_offset else embeddings

    def _run_kernel(
        self,
        embeddings: Float32Array,
        windows: Sequence[QueryWindow],
        slots: Sequence[int],
        thumbnails: Thumbnails,
        *,
        uses_context: bool,
    ) -> tuple[Int64Array, Float32Array, Float32Array, Int64Array]:
        """Check the arguments of `classify`, and return the outputs of `_classify_batch` and the slots."""
        row_count, support_set = len(windows), self.support_set
        vectors, assigned_slots = np.array(embeddings, np.float32, order="C"), np.array(slots, np.int64)
        if vectors.shape != (row_count, self._embedding_dim) or assigned_slots.shape != (row_count,):
            raise ValueError(
                f"{row_count} windows need embeddings of shape {(row_count, self._embedding_dim)} and "
                f"{row_count} slots, got {vectors.shape} and {len(slots)}"
            )
        addresses = np.array([window.address for window in windows if window.support_set is support_set], np.int64)
        if len(addresses) != row_count:
            raise ValueError("all windows must come from create_window of this classifier")
        top_k_classes = np.empty((row_count, self._top_k), np.int64)
        probabilities, unknown_scores = np.empty((row_count, self._top_k), np.float32), np.empty(row_count, np.float32)
        completed_count = _classify_batch.call_unchecked(
            self._calibrator,
            self._has_still_network,
            uses_context,
            support_set,
            self._scale_parts(vectors),
            _stack_thumbnails(thumbnails, row_count),
            addresses,
            assigned_slots,
            top_k_classes,
            probabilities,
            unknown_scores,
        )
        if completed_count < row_count:
            slot, entry_count = slots[completed_count], windows[completed_count].entry_count
            raise ValueError(f"slots[{completed_count}] is {slot}, but its window has {entry_count} entries")
        return top_k_classes, probabilities, unknown_scores, assigned_slots


def _stack_thumbnails(thumbnails: Thumbnails, row_count: int) -> UInt8Array:
    """Return a writable array of `row_count` thumbnails, or of none. Each input must be C-contiguous."""
    # `np.stack` would release the GIL for each row.
    content = b"" if thumbnails is None else bytearray().join([thumbnail.data for thumbnail in thumbnails])
    if not content:
        return _NO_THUMBNAILS
    if len(content) != row_count * THUMBNAIL_SIZE * THUMBNAIL_SIZE * 3:
        raise ValueError(f"expected {row_count} thumbnails of shape {_THUMBNAIL_SHAPE}, got {len(content)} bytes")
    return np.ndarray((row_count, *_THUMBNAIL_SHAPE), np.uint8, content)


@Kernel
def _classify_batch(
    calibrator: CalibratorWeights,
    has_still_network: bool,
    uses_context: bool,
    support_set: SupportSet,
    vectors: Float32Array,
    thumbnails: UInt8Array,
    window_addresses: Int64Array,
    slots: Int64Array,
    top_k_classes: Int64Array,
    probabilities: Float32Array,
    unknown_scores: Float32Array,
) -> int:
    """Overwrite `vectors` and `slots`, and fill the last three arrays. Returns the rows before any invalid slot."""
    has_other_classes = len(support_set.prototypes) > TOP_K
    for row in range(len(vectors)):
        window = view_window(window_addresses[row], support_set)
        if not NO_SLOT <= slots[row] < window.header[0].entry_count:
            return row
        comparison = compare_with_gallery(support_set, vectors[row], get_thumbnail(thumbnails, row))
        logits = run_still_network(calibrator.still, comparison.features, has_other_classes)
        slots[row] = update_window(window, support_set, vectors[row], comparison, logits, slots[row])
        context = select_context(window, slots[row])
        if uses_context and (len(context) > 1 or not has_still_network):
            still_logits, logits = (
                logits,
                run_stream_network(calibrator.stream, compute_features(window, support_set, context)),
            )
            if has_still_network:
                # A few entries are weak evidence, so the stream network takes over gradually.
                still_share = np.float32(2 / (len(context) + 1))
                for rank in range(len(comparison.top_k_classes)):
                    logits[rank] += still_share * (still_logits[rank] - logits[rank])
        softmax_in_place(logits)
        for rank, class_index in enumerate(comparison.top_k_classes):
            top_k_classes[row, rank], probabilities[row, rank] = class_index, logits[rank]
        unknown_scores[row] = _discount_rivals(probabilities[row], logits[-1]) if has_still_network else logits[-1]
    return len(vectors)


@subroutine
def _discount_rivals(probabilities: Float32Array, unknown_probability: np.float32) -> np.float32:
    """Return the probability of unknown against the best class alone, and scale `probabilities` to the remainder.

    A label is right only if it is the best class, so the other classes are no reason to give one.
    """
    best = ZERO
    for rank in range(len(probabilities)):
        best = max(best, probabilities[rank])
    total = max(unknown_probability + best, _MIN_PROBABILITY)
    scale = min(best / total / max(ONE - unknown_probability, _MIN_PROBABILITY), ONE)
    for rank in range(len(probabilities)):
        probabilities[rank] *= scale
    return unknown_probability / total
