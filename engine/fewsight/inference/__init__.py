"""Resolve, build and run the ONNX models that compute embeddings and detections."""
