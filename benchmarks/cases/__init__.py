"""The cases of speed.py. Each is a function of a `BenchmarkRun`."""
