"""Convert another library's ONNX detector to a self-describing one."""
