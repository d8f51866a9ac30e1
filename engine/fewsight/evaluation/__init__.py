"""Measure classification accuracy and unknown-object detection."""
