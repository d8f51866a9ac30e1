import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsight.inspection.search import find_nearest


@settings(max_examples=25)
@given(st.integers(1, 700), st.integers(1, 40), st.integers(1, 9), st.integers(0, 2**32))
def test_find_nearest_matches_exhaustive_search(query_count, candidate_count, dimension, seed):
    rng = np.random.default_rng(seed)
    queries, candidates = (rng.standard_normal((n, dimension), np.float32) for n in (query_count, candidate_count))
    distances = np.square(queries[:, None] - candidates).sum(axis=2)
    found = distances[np.arange(query_count), find_nearest(queries, candidates)]
    np.testing.assert_allclose(found, distances.min(axis=1), atol=1e-4)
