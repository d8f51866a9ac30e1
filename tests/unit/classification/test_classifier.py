"""The classifier's interface and invariants, on synthetic embeddings."""

import copy
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsight.classification.calibrator import CalibratorWeights
from fewsight.classification.classifier import OpenSetClassifier
from fewsight.classification.decision import decide_prediction
from fewsight.classification.query_window import NO_SLOT
from fewsight.classification.still_features import TOP_K
from fewsight.imaging._ops import THUMBNAIL_SIZE

CALIBRATOR = CalibratorWeights.load()
EMBEDDING_DIM = 40


def create_task(class_count=4, query_count=12, seed=0):
    """Return a classifier, and queries from its classes and three unknown ones."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(0, 1, (class_count + 3, EMBEDDING_DIM))

    def sample_embeddings(class_indices):
        return (centers[class_indices] + rng.normal(0, 0.7, (len(class_indices), EMBEDDING_DIM))).astype(np.float32)

    gallery = {str(index): sample_embeddings([index] * 3) for index in range(class_count)}
    classifier = OpenSetClassifier(gallery, rng.normal(0, 1, (4, EMBEDDING_DIM)).astype(np.float32), CALIBRATOR)
    return classifier, sample_embeddings(rng.integers(len(centers), size=query_count))


def classify_stream(classifier, queries):
    return classifier.classify(queries, [classifier.create_window()] * len(queries), [NO_SLOT] * len(queries))


@settings(max_examples=40)
@given(st.integers(0, 999), st.integers(1, 9), st.sampled_from([1, 5, 17, 96]), st.sets(st.integers(1, 149)))
def test_classify_any_batching_gives_identical_results(seed, class_count, capacity, boundaries):
    classifier, queries = create_task(class_count, 150, seed)
    rng = np.random.default_rng(seed)
    stream_indices, keeps_slot = rng.choice(3, len(queries), p=[0.8, 0.1, 0.1]), rng.random(len(queries)) < 0.2

    # The reference classifies one row at a time, and one stream after the other.
    expected, slots = {}, [NO_SLOT] * len(queries)
    for stream_index in range(3):
        window, last_slot = classifier.create_window(capacity), NO_SLOT
        for row in np.flatnonzero(stream_indices == stream_index):
            slots[row] = last_slot if keeps_slot[row] else NO_SLOT
            (probabilities,), (last_slot,) = classifier.classify(queries[[row]], [window], [slots[row]])
            expected[row] = probabilities, last_slot

    windows, actual = [classifier.create_window(capacity) for _ in range(3)], []
    for start, end in pairwise([0, *sorted(boundaries), len(queries)]):
        batch_windows = [windows[index] for index in stream_indices[start:end]]
        actual += zip(*classifier.classify(queries[start:end], batch_windows, slots[start:end]), strict=True)
    assert dict(enumerate(actual)) == expected


def test_classify_concurrent_threads_match_serial_results():
    classifier, queries = create_task(8, 800)
    streams = np.split(queries, 4)
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(lambda stream: classify_stream(classifier, stream), streams))
    assert actual == [classify_stream(classifier, stream) for stream in streams]


def test_classify_independently_matches_empty_windows():
    classifier, queries = create_task(8)
    queries[3] = queries[2]
    expected = [classify_stream(classifier, query[None])[0][0] for query in queries]
    assert classifier.classify_independently(queries) == expected


def test_insert_query_builds_same_window_as_classify():
    classifier, queries = create_task()
    window = classifier.create_window()
    slots = [classifier.insert_query(window, query) for query in queries[:-1]]
    (actual,), (slot,) = classifier.classify(queries[-1:], [window], [NO_SLOT])
    (*_, expected), expected_slots = classify_stream(classifier, queries)
    assert [*slots, slot] == expected_slots
    assert actual.labels == pytest.approx(expected.labels, abs=1e-5)


def test_classify_any_array_layout_leaves_input_unchanged():
    classifier, queries = create_task()
    read_only = np.asfortranarray(queries, np.float64)
    read_only.flags.writeable = False
    assert classify_stream(classifier, read_only) == classify_stream(classifier, queries)
    assert np.array_equal(queries, read_only)


def test_classify_empty_batch_returns_empty_lists():
    classifier, queries = create_task()
    assert classifier.classify(queries[:0], [], []) == ([], [])
    assert classifier.classify_independently(queries[:0]) == []


def test_classify_empty_gallery_returns_unknown():
    references = np.eye(4, dtype=np.float32)
    (probabilities,) = OpenSetClassifier({}, references, CALIBRATOR).classify_independently(references[:1])
    assert (probabilities.labels, probabilities.unknown) == ({}, 1)


@pytest.mark.parametrize(
    ("shape", "slots", "message"),
    [
        pytest.param((1, EMBEDDING_DIM + 1), [NO_SLOT], r"got \(1, 41\)", id="dimension"),
        pytest.param((2, EMBEDDING_DIM), [NO_SLOT], r"got \(2, 40\)", id="row_count"),
        pytest.param((1, EMBEDDING_DIM), [], "1 slots", id="slot_count"),
        pytest.param((1, EMBEDDING_DIM), [0], r"slots\[0\] is 0, but its window has 0 entries", id="unused_slot"),
        pytest.param((1, EMBEDDING_DIM), [-2], r"slots\[0\] is -2", id="negative_slot"),
    ],
)
def test_classify_invalid_arguments_raise(shape, slots, message):
    classifier, _ = create_task()
    with pytest.raises(ValueError, match=message):
        classifier.classify(np.ones(shape, np.float32), [classifier.create_window()], slots)


def test_query_window_misuse_raises():
    classifier, queries = create_task()
    foreign_window = create_task(2)[0].create_window()
    with pytest.raises(ValueError, match="of this classifier"):
        classifier.classify(queries[:1], [foreign_window], [NO_SLOT])
    with pytest.raises(ValueError, match="of this classifier"):
        classifier.insert_query(foreign_window, queries[0])
    with pytest.raises(ValueError, match=r"shape \(1, 40\)"):
        classifier.insert_query(classifier.create_window(), queries[0, :8])
    with pytest.raises(ValueError, match="capacity"):
        classifier.create_window(0)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(foreign_window)


def test_normalized_similarity_is_zero_between_classes_and_one_for_identical():
    embeddings = np.eye(4, dtype=np.float32) + 1
    classifier = OpenSetClassifier({"a": embeddings[:1], "b": embeddings[1:2]}, embeddings[2:], CALIBRATOR)
    assert classifier.compute_normalized_similarity(embeddings[0], embeddings[1]) == pytest.approx(0, abs=1e-5)
    assert classifier.compute_normalized_similarity(embeddings[0], 3 * embeddings[0]) == pytest.approx(1)


def test_classify_ten_thousand_classes_labels_known_queries():
    rng = np.random.default_rng(1)
    embeddings = (rng.normal(0, 1, (10_000, 1, 128)) + rng.normal(0, 0.5, (10_000, 3, 128))).astype(np.float32)
    gallery = {str(index): rows[:2] for index, rows in enumerate(embeddings)}
    classifier = OpenSetClassifier(gallery, rng.normal(0, 1, (24, 128)).astype(np.float32), CALIBRATOR)
    results, _ = classify_stream(classifier, embeddings[::100, 2])
    assert [decide_prediction(probabilities, 0.5).label for probabilities in results] == list(gallery)[::100]


@given(
    st.integers(0, 999),
    st.integers(1, 9),
    st.integers(1, 4),
    st.sampled_from([1, 5, 33]),
    st.sampled_from([0, 1e-4, 1]),
)
def test_classify_degenerate_embeddings_give_probabilities(seed, class_count, shot_count, embedding_dim, noise_std):
    rng = np.random.default_rng(seed)

    def sample_embeddings(count):
        return (rng.choice([0, 1, 1, 1]) * rng.normal(1, noise_std, (count, embedding_dim))).astype(np.float32)

    gallery = {str(index): sample_embeddings(shot_count) for index in range(class_count)}
    classifier = OpenSetClassifier(gallery, sample_embeddings(3), CALIBRATOR)
    window = classifier.create_window(4)
    for _ in range(8):
        (probabilities,), _ = classifier.classify(sample_embeddings(1), [window], [NO_SLOT])
        assert min(probabilities.unknown, *probabilities.labels.values()) >= 0
        total = probabilities.unknown + sum(probabilities.labels.values())
        assert total == pytest.approx(1, abs=1e-4) if class_count <= TOP_K else total <= 1.0001


def create_color_task():
    """Return two classes with the same embeddings, their thumbnails, and the references."""
    rng = np.random.default_rng(0)
    rows = (rng.normal(0, 1, EMBEDDING_DIM) + rng.normal(0, 0.5, (3, EMBEDDING_DIM))).astype(np.float32)
    thumbnails = {label: np.full((3, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), 100, np.uint8) for label in ("red", "green")}
    thumbnails["red"][:, 14:42, 14:42, 0] = thumbnails["green"][:, 14:42, 14:42, 1] = 220
    return dict.fromkeys(thumbnails, rows), thumbnails, rng.normal(0, 1, (4, EMBEDDING_DIM)).astype(np.float32)


def test_classify_equal_embeddings_are_separated_by_color():
    embeddings, thumbnails, references = create_color_task()
    classifier = OpenSetClassifier(embeddings, references, CALIBRATOR, thumbnails=thumbnails)
    results = classifier.classify_independently(embeddings["red"][:2], [thumbnails["green"][0], thumbnails["red"][0]])
    assert [decide_prediction(probabilities, 0.5).label for probabilities in results] == ["green", "red"]


def test_classify_monochrome_query_ignores_color_of_gallery():
    embeddings, thumbnails, references = create_color_task()
    classifier = OpenSetClassifier(embeddings, references, CALIBRATOR, thumbnails=thumbnails)
    query, monochrome = embeddings["red"][:1], thumbnails["red"][:1, :, :, :1].repeat(3, axis=3)
    assert classifier.classify_independently(query, monochrome) == classifier.classify_independently(query)


def test_classify_wrong_thumbnail_size_raises():
    classifier, queries = create_task()
    with pytest.raises(ValueError, match="expected 1 thumbnails of shape"):
        classifier.classify_independently(queries[:1], np.zeros((1, 8, 8, 3), np.uint8))


def test_classify_fused_embeddings_ignore_scale_of_each_part():
    embeddings, _, references = create_color_task()
    classifier = OpenSetClassifier({"a": embeddings["red"][:2]}, references, CALIBRATOR, refiner_offset=10)
    query = embeddings["red"][2]
    expected, actual = classifier.classify_independently(np.stack([query, np.r_[50 * query[:10], query[10:] / 7]]))
    assert actual.unknown == pytest.approx(expected.unknown, rel=1e-3)
