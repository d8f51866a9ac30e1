import numpy as np
import pytest

from fewsight.classification.class_space import compute_class_cosines, fit_class_space, project_query
from fewsight.core.typing import l2_normalize


@pytest.mark.parametrize("class_count", [2, 7, 40])
def test_class_cosines_match_explicit_whitening(class_count):
    vectors = l2_normalize(np.random.default_rng(0).normal(0.5, 1, (class_count + 1, 24)).astype(np.float32))
    query, prototypes = vectors[0], vectors[1:]
    space = fit_class_space(prototypes)
    projected = project_query(space, prototypes @ query)
    actual = [compute_class_cosines(space, projected, index) for index in range(class_count)]

    centered = vectors - prototypes.mean(axis=0)
    scatter = centered[1:].T @ centered[1:]
    whitening = np.linalg.cholesky(np.linalg.inv(scatter + np.eye(24) * scatter.trace() / class_count))
    expected = [rows[1:] @ rows[0] for rows in map(l2_normalize, (centered, centered @ whitening))]
    np.testing.assert_allclose(np.transpose(actual), expected, atol=1e-4)
