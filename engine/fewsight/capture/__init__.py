"""Capture frames from USB cameras, network streams and files, for `serve` and `publish`."""
