"""A stream's recent queries: one entry for each object, however many frames it stays in view.

All similarities here are normalized (see `normalize_similarity`). An insertion computes those of
its own entry, and updates one row and column of the Gram matrix. Nothing else depends on the
embedding's dimension.
"""

from typing import Any, NamedTuple, NoReturn

import numpy as np
from numba import carray

from fewsight.classification.color import COLOR_DIM, ColorHistogram, blend_similarity
from fewsight.classification.kernels.jit import subroutine
from fewsight.classification.kernels.linalg import ONE, ZERO, allocate_matrix, dot_rows, pad_length
from fewsight.classification.kernels.simd import LANES, broadcast, cast_to_pointer, load, maximum, store, sum_lanes
from fewsight.classification.still_features import GalleryComparison, StillFeature
from fewsight.classification.support_set import SupportSet, clip_similarity, normalize_similarity
from fewsight.core.typing import Float32Array, Int64Array

WINDOW_CAPACITY = 96
NO_SLOT = -1  # The slot of an object that has no entry yet.

_DUPLICATE_SIMILARITY = 0.95  # Above it, a query adds no information to an entry.
_CLUSTER_SIMILARITY = 0.4  # Above it, two entries are taken to be of one class.
_MAX_CLUSTER_SIZE = 32
# A query is redundant if it is related to nearly all of the last objects.
_RUN_SIMILARITY, _RUN_LENGTH, _MIN_RUN_FRACTION = 0.25, 6, 0.7
_MAX_STILL_LOGIT = np.float32(8)  # A class outside the top k has its negative.

_ENTRY = np.dtype(
    [
        ("last_seen", np.int64),  # The header's `object_count` when the entry was last written.
        ("best_similarity", np.float32),  # These three are over the prototypes.
        ("second_similarity", np.float32),
        ("mean_similarity", np.float32),
        ("negative_similarity", np.float32),  # To the nearest negative.
        ("reference_similarity", np.float32),  # To the nearest reference image.
        ("retained_norm", np.float32),  # After whitening.
        ("border_log_distance", np.float32),
        ("unknown_probability", np.float32),  # These two are the still network's.
        ("log_partition", np.float32),
        ("has_color", np.bool_),
        ("is_redundant", np.bool_),
    ],
    align=True,
)
_HEADER = np.dtype(
    [
        ("capacity", np.int64),
        ("entry_count", np.int64),
        ("object_count", np.int64),  # The number of objects that were ever given an entry of their own.
        ("entries_address", np.intp),
        ("vectors_address", np.intp),
        ("gram_address", np.intp),
        ("prototype_similarities_address", np.intp),
        ("image_similarities_address", np.intp),
        ("still_logits_address", np.intp),
        ("colors_address", np.intp),
    ]
)


class WindowView(NamedTuple):
    """A window's arrays, as kernels see them. The first `entry_count` slots are in use."""

    header: Any  # (1,) `_HEADER` record.
    entries: Any  # (capacity,) `_ENTRY` records.
    vectors: Float32Array  # (capacity, d), whitened.
    gram: Float32Array  # (capacity, padded capacity): clipped similarities between entries.
    prototype_similarities: Float32Array  # (capacity, k)
    image_similarities: Float32Array  # (capacity, k): to the nearest image of each class.
    still_logits: Float32Array  # (capacity, k), clipped.
    colors: Float32Array  # (capacity, COLOR_DIM): the `OBJECT` histograms.


class QueryWindow:
    """Owns the memory of one window. It is not thread-safe.

    Kernels take its `address`, so that a batch over many windows costs one integer for each row.
    """

    __slots__ = ("_arrays", "_header", "address", "prototype_similarities", "support_set")

    def __init__(self, support_set: SupportSet, capacity: int = WINDOW_CAPACITY) -> None:
        if capacity < 1:
            raise ValueError(f"capacity must be at least 1, got {capacity}")
        class_count, embedding_dim = support_set.prototypes.shape
        self.support_set = support_set
        self.prototype_similarities = np.zeros((capacity, class_count), np.float32)
        self._arrays: dict[str, np.ndarray] = {
            "entries_address": np.zeros(capacity, _ENTRY),
            "vectors_address": np.zeros((capacity, embedding_dim), np.float32),
            # `gather_similarities` reads into the spare row.
            "gram_address": np.zeros((capacity + 1, pad_length(capacity)), np.float32),
            "prototype_similarities_address": self.prototype_similarities,
            "image_similarities_address": np.zeros((capacity, class_count), np.float32),
            "still_logits_address": np.zeros((capacity, class_count), np.float32),
            "colors_address": np.zeros((capacity, COLOR_DIM), np.float32),
        }
        self._header = np.zeros((), _HEADER)
        self._header["capacity"] = capacity
        for field, array in self._arrays.items():
            self._header[field] = array.ctypes.data
        self.address: int = self._header.ctypes.data

    def __reduce__(self) -> NoReturn:
        raise TypeError("a QueryWindow holds memory addresses, and cannot be copied or pickled")

    @property
    def entry_count(self) -> int:
        return int(self._header["entry_count"])


@subroutine
def view_window(address: int, support_set: SupportSet) -> WindowView:
    """Return the arrays of the live `QueryWindow` at `address`, which was created for `support_set`."""
    header_array = carray(cast_to_pointer(address), 1, _HEADER)
    header = header_array[0]
    capacity, (class_count, embedding_dim) = header.capacity, support_set.prototypes.shape
    return WindowView(
        header_array,
        carray(cast_to_pointer(header.entries_address), capacity, _ENTRY),
        carray(cast_to_pointer(header.vectors_address), (capacity, embedding_dim), np.float32),
        carray(cast_to_pointer(header.gram_address), (capacity, pad_length(capacity)), np.float32),
        carray(cast_to_pointer(header.prototype_similarities_address), (capacity, class_count), np.float32),
        carray(cast_to_pointer(header.image_similarities_address), (capacity, class_count), np.float32),
        carray(cast_to_pointer(header.still_logits_address), (capacity, class_count), np.float32),
        carray(cast_to_pointer(header.colors_address), (capacity, COLOR_DIM), np.float32),
    )


@subroutine
def update_window(
    window: WindowView,
    support_set: SupportSet,
    vector: Float32Array,
    comparison: GalleryComparison,
    still_logits: Float32Array,
    slot: int,
) -> int:
    """Write the whitened `vector` and its results to the window, and return its slot.

    It replaces the entry in `slot`, so that an object that stays in view never fills the window.
    """
    header = window.header[0]
    similarities = _compare_with_entries(window, support_set, vector, comparison.colors)
    if slot == NO_SLOT:
        slot = _find_mergeable_slot(similarities[: header.entry_count])
    if slot == NO_SLOT:
        is_redundant = _continues_run(window, similarities)
        header.object_count += 1
        if header.entry_count < header.capacity:
            slot = header.entry_count
            header.entry_count += 1
        else:
            slot = _select_eviction_slot(window)
        window.entries[slot].is_redundant = is_redundant

    similarities[slot] = 1
    gram, stored_vector = window.gram, window.vectors[slot]
    for other in range(header.entry_count):
        gram[slot, other] = gram[other, slot] = clip_similarity(similarities[other])
    for index in range(len(vector)):
        stored_vector[index] = vector[index]
    window.entries[slot].last_seen = header.object_count
    _store_comparison(window, slot, comparison)
    _store_still_logits(window, slot, comparison.top_k_classes, still_logits)
    return slot


@subroutine
def select_context(window: WindowView, query_slot: int) -> Int64Array:
    """Return the slots to classify the entry in `query_slot` with. That slot comes first.

    A long run of one class is evidence for that class, but would only bias the window for others.
    """
    entries, gram = window.entries, window.gram
    threshold = _RUN_SIMILARITY if entries[query_slot].is_redundant else _CLUSTER_SIMILARITY
    slots = np.empty(window.header[0].entry_count, np.int64)
    slots[0], count = query_slot, 1
    for slot in range(len(slots)):
        if slot != query_slot and (not entries[slot].is_redundant or gram[query_slot, slot] > threshold):
            slots[count] = slot
            count += 1
    return slots[:count]


@subroutine
def gather_similarities(window: WindowView, slots: Int64Array) -> Float32Array:
    """Return `window.gram[slots][:, slots]`, padded with zeros."""
    # Slots are mostly consecutive, so this copies whole vectors. One that overruns is overwritten by the next.
    vector_starts, vector_count = np.empty(len(slots), np.int64), 0
    for column in range(len(slots)):
        if column == 0 or slots[column] != slots[column - 1] + 1 or column - vector_starts[vector_count - 1] == LANES:
            vector_starts[vector_count] = column
            vector_count += 1
    gram, gathered = window.gram, allocate_matrix(len(slots) + 1, pad_length(len(slots)))
    for row in range(len(slots)):
        for column in vector_starts[:vector_count]:
            store(gathered, row, column, load(gram, slots[row], slots[column]))
        store(gathered, row, len(slots), broadcast(0))
    return gathered[: len(slots)]


@subroutine
def _compare_with_entries(
    window: WindowView, support_set: SupportSet, vector: Float32Array, colors: Float32Array
) -> Float32Array:
    """Return the query's similarity to each entry in use, shape (capacity,)."""
    header, entries, color_baseline = window.header[0], window.entries, support_set.colors.inter_class_similarity
    similarities, color_similarities = np.empty(header.capacity, np.float32), np.empty(header.capacity, np.float32)
    dot_rows(window.vectors[: header.entry_count], vector, similarities)
    if len(colors):
        dot_rows(window.colors[: header.entry_count], colors[ColorHistogram.OBJECT.value], color_similarities)
    for slot in range(header.entry_count):
        similarities[slot] = normalize_similarity(similarities[slot], support_set.inter_class_cosine)
        if len(colors) and entries[slot].has_color:
            similarities[slot] = blend_similarity(similarities[slot], color_similarities[slot], color_baseline)
    return similarities


@subroutine
def _store_comparison(window: WindowView, slot: int, comparison: GalleryComparison) -> None:
    entry, features, similarities = window.entries[slot], comparison.features[0], comparison.prototype_similarities
    for class_index in range(len(similarities)):
        window.prototype_similarities[slot, class_index] = similarities[class_index]
        window.image_similarities[slot, class_index] = comparison.image_similarities[class_index]
    entry.best_similarity = similarities[comparison.top_k_classes[0]]
    entry.second_similarity = similarities[comparison.top_k_classes[1]] if len(similarities) > 1 else ZERO
    entry.mean_similarity = features[StillFeature.MEAN_SIMILARITY.value]
    entry.negative_similarity = features[StillFeature.NEGATIVE_SIMILARITY.value]
    entry.reference_similarity = features[StillFeature.REFERENCE_SIMILARITY.value]
    entry.retained_norm = features[StillFeature.RETAINED_NORM.value]
    entry.border_log_distance = features[StillFeature.BORDER_LOG_DISTANCE.value]
    entry.has_color = len(comparison.colors) > 0
    if entry.has_color:
        for column in range(COLOR_DIM):
            window.colors[slot, column] = comparison.colors[ColorHistogram.OBJECT.value, column]


@subroutine
def _store_still_logits(window: WindowView, slot: int, top_k_classes: Int64Array, logits: Float32Array) -> None:
    stored, partition = window.still_logits[slot], ZERO
    for class_index in range(len(stored)):
        stored[class_index] = -_MAX_STILL_LOGIT
    for rank, class_index in enumerate(top_k_classes):
        stored[class_index] = min(max(logits[rank], -_MAX_STILL_LOGIT), _MAX_STILL_LOGIT)
    for logit in logits:
        partition += np.exp(min(logit, _MAX_STILL_LOGIT))
    entry = window.entries[slot]
    entry.unknown_probability, entry.log_partition = ONE / partition, np.log(partition)


@subroutine
def _find_mergeable_slot(similarities: Float32Array) -> int:
    """Return the nearest slot if the query duplicates it or its cluster is full, and otherwise `NO_SLOT`.

    A merge does not age the other entries, so they survive hours of one unknown object.
    """
    nearest_slot, max_similarity, cluster_size = NO_SLOT, -np.inf, 0
    for slot in range(len(similarities)):
        cluster_size += similarities[slot] > _CLUSTER_SIMILARITY
        if similarities[slot] > max_similarity:
            nearest_slot, max_similarity = slot, similarities[slot]
    return nearest_slot if max_similarity > _DUPLICATE_SIMILARITY or cluster_size >= _MAX_CLUSTER_SIZE else NO_SLOT


@subroutine
def _continues_run(window: WindowView, similarities: Float32Array) -> bool:
    """Return whether a query with these `similarities` is related to nearly all of the last objects."""
    header, entries = window.header[0], window.entries
    recent_count = related_count = 0
    for slot in range(header.entry_count):
        if header.object_count - entries[slot].last_seen < _RUN_LENGTH:
            recent_count += 1
            related_count += similarities[slot] > _RUN_SIMILARITY
    return related_count >= _RUN_LENGTH - 1 and related_count >= _MIN_RUN_FRACTION * recent_count


@subroutine
def _select_eviction_slot(window: WindowView) -> int:
    """Return the slot that maximizes age times local density, so that a frequent class evicts its own entries."""
    header, entries, gram = window.header[0], window.entries, window.gram
    best_slot, best_score = 0, -1.0
    for slot in range(header.capacity):
        density = broadcast(0)
        for column in range(0, gram.shape[1], LANES):
            similarities = maximum(load(gram, slot, column), 0)
            density += similarities * similarities
        score = sum_lanes(density) * (header.object_count - entries[slot].last_seen)
        if score > best_score:
            best_slot, best_score = slot, score
    return best_slot
