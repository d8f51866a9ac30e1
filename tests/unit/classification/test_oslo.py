import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import fewsight
from fewsight.classification.kernels.simd import LANES
from fewsight.classification.oslo import GramMatrix, solve_from_gram
from fewsight.core.typing import l2_normalize

compiled_solve_from_gram = numba.njit(lambda gram, image_counts: solve_from_gram(gram, image_counts))


def solve_reference(support, labels, queries, *, standard_likelihood=False, center=True):
    """Apply the paper's equations in float64, and return the final cosines and the inlier logits."""
    mean = np.concatenate([support, queries]).mean(axis=0, dtype=np.float64) * center
    support, queries = l2_normalize(support - mean), l2_normalize(queries - mean)
    class_sums = centroids = np.stack([support[labels == label].sum(axis=0) for label in np.unique(labels)])
    assignments = np.full((len(queries), len(class_sums)), 1 / len(class_sums))
    for _ in range(2):
        cosines = queries @ l2_normalize(centroids).T
        logits = (assignments * cosines).sum(axis=1, keepdims=True) / 0.05
        inlierness = 1 if standard_likelihood else 1 / (1 + np.exp(-logits))
        assignments = softmax(inlierness * cosines / 0.1)
        centroids = class_sums + (inlierness * assignments).T @ queries
    return queries @ l2_normalize(centroids).T, logits[:, 0]


def softmax(values):
    return np.exp(values) / np.exp(values).sum(axis=1, keepdims=True)


@st.composite
def tasks(draw):
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    class_count, feature_dim = draw(st.integers(1, 7)), draw(st.integers(8, 70))
    query_count = draw(st.integers(2, 23) | st.integers(60, 140))  # The larger ones span blocks.
    labels = rng.permutation(np.repeat(np.arange(class_count), rng.integers(1, 5, class_count)))
    support, queries = (
        rng.normal(1, 1, (count, feature_dim)).astype(np.float32) for count in (len(labels), query_count)
    )
    return support, labels, queries


def test_oslo_matches_authors_test_vectors(data):
    paths = sorted((data / "oslo-vectors").glob("*.npz"))
    assert len(paths) == 4
    for expected in map(np.load, paths):
        hyperparameters = {name: expected[name] for name in ("steps", "lambda_xi", "lambda_z")}
        actual = fewsight.oslo(expected["support"], expected["support_labels"], expected["queries"], **hyperparameters)
        np.testing.assert_allclose(actual.probabilities, expected["probabilities"], atol=1e-5, rtol=0)
        np.testing.assert_allclose(actual.outlier_scores, expected["outlier_scores"], atol=1e-5, rtol=0)


@given(tasks(), st.booleans())
def test_oslo_matches_reference_and_leaves_input_unchanged(task, standard_likelihood):
    original = [array.copy() for array in task]
    result = fewsight.oslo(*task, standard_likelihood=standard_likelihood)
    cosines, logits = solve_reference(*task, standard_likelihood=standard_likelihood)
    np.testing.assert_allclose(result.probabilities, softmax(cosines), atol=1e-4)
    np.testing.assert_allclose(result.outlier_logits, -logits, atol=2e-3)
    assert all(map(np.array_equal, original, task))


@given(tasks(), st.integers(0, 99))
def test_oslo_permuted_input_gives_permuted_result(task, seed):
    support, labels, queries = task
    support_order, query_order = (np.random.default_rng(seed).permutation(len(rows)) for rows in (support, queries))
    expected = fewsight.oslo(*task)
    actual = fewsight.oslo(support[support_order], -labels[support_order], queries[query_order])
    np.testing.assert_allclose(actual.probabilities[:, ::-1], expected.probabilities[query_order], atol=1e-4)
    np.testing.assert_allclose(actual.outlier_logits, expected.outlier_logits[query_order], atol=2e-3)


@given(tasks(), st.integers(-6, 12), st.floats(-10, 10))
def test_oslo_scaled_and_shifted_features_give_same_result(task, exponent, shift):
    support, labels, queries = task
    actual = fewsight.oslo((support + shift) * 10.0**exponent, labels, (queries + shift) * 10.0**exponent)
    np.testing.assert_allclose(actual.probabilities, fewsight.oslo(*task).probabilities, atol=1e-3)


@given(st.data(), st.integers(1, 5), st.integers(0, 140), st.integers(1, 20))
def test_oslo_any_finite_features_give_valid_probabilities(data, support_count, query_count, feature_dim):
    shape = support_count + query_count, feature_dim
    rows = data.draw(arrays(np.float32, shape, elements=st.floats(-1e6, 1e6, width=32)))
    labels = data.draw(arrays(np.int64, support_count, elements=st.integers(0, 2)))
    result = fewsight.oslo(rows[:support_count], labels, rows[support_count:])
    np.testing.assert_allclose(result.probabilities.sum(axis=1), 1, atol=1e-5)
    assert (result.probabilities >= 0).all()
    assert ((result.outlier_scores >= 0) & (result.outlier_scores <= 1)).all()
    assert np.isfinite(result.outlier_logits).all()


@given(tasks(), st.sampled_from([np.nan, np.inf, -np.inf]), st.booleans(), st.integers(0, 999))
def test_oslo_non_finite_feature_raises(task, value, is_in_support, index):
    support, labels, queries = task
    rows = support if is_in_support else queries
    rows.flat[index % rows.size] = value
    with pytest.raises(ValueError, match="NaN or infinity"):
        fewsight.oslo(support, labels, queries)


@given(tasks())
def test_solve_from_gram_matches_reference(task):
    support, labels, queries = task
    image_counts = np.bincount(labels)
    prototypes, queries = l2_normalize(support[: len(image_counts)]), l2_normalize(queries)
    padded_queries = np.pad(queries, ((0, -len(queries) % LANES), (0, 0)))
    gram = GramMatrix(prototypes @ prototypes.T, prototypes @ padded_queries.T, queries @ padded_queries.T)
    cosines, logits = compiled_solve_from_gram(gram, image_counts.astype(np.float32))
    class_indices = np.repeat(np.arange(len(image_counts)), image_counts)
    expected_cosines, expected_logits = solve_reference(prototypes[class_indices], class_indices, queries, center=False)
    np.testing.assert_allclose(cosines.T[: len(queries)], expected_cosines, atol=1e-4)
    np.testing.assert_allclose(logits[0, : len(queries)], expected_logits, atol=2e-3)


@pytest.mark.parametrize("solve", [fewsight.oslo, fewsight.prototypes, fewsight.nearest_neighbours])
def test_solver_accepts_lists_and_string_labels(solve):
    result = solve([[0, 1, 0], [1, 0, 0]], ["pear", "apple"], [[1, 0.1, 0], [0.1, 1, 0], [0, 0, 1]])
    assert list(result.labels[:2]) == ["apple", "pear"]
    assert result.outlier_logits.argmax() == 2


def test_oslo_degenerate_input_gives_finite_result():
    assert fewsight.oslo(np.ones((2, 4)), [0, 1], np.ones((3, 4))).probabilities.tolist() == [[0.5, 0.5]] * 3
    assert fewsight.oslo(np.eye(2), [0, 1], np.empty((0, 2))).probabilities.shape == (0, 2)


@pytest.mark.parametrize(
    ("labels", "queries", "message"),
    [([0], [[1, 0]], "one label for each"), ([0, 1], [[1, 0, 0]], "expected support"), ([0, 1], [[np.nan, 0]], "NaN")],
)
def test_oslo_invalid_input_raises(labels, queries, message):
    with pytest.raises(ValueError, match=message):
        fewsight.oslo(np.eye(2), labels, queries)
