"""Value types and errors that every layer shares. It imports neither OpenCV, Numba nor ONNX Runtime."""
