"""Processes, load generators and interleaved measurement, for speed.py."""
