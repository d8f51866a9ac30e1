"""Numba kernels of box association. Their constants are in this package, because only it is in the cache key."""
