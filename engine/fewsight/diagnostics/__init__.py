"""Host setup: the checks of `doctor`, and the cache warm-up of `prepare`."""
