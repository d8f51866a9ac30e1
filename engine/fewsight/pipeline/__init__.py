"""The stages from frames to events, which `serve`, `scan`, `eval` and `Recognizer` share."""
