"""Decoding of images and videos, cropping to the model's input, and drawing of results."""
