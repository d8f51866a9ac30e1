"""Training of the built-in class-agnostic detector, `--find objects`."""
