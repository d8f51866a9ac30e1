"""Numba infrastructure: compilation and caching, a SIMD type, and small-matrix linear algebra."""
