"""Golden tests: nothing that a release published may be removed or changed, and additions are free.

They use only released interfaces (the command line, HTTP, ZeroMQ, sinks and the documented Python names), so
they run unchanged against any version. `record.py` writes `snapshots/` and `data/` from a release.
"""
