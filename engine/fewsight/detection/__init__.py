"""Detectors, which locate the objects in a frame."""
