"""Helpers for the file system, the host and the terminal."""
