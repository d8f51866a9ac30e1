"""Export PyTorch backbones to self-describing ONNX files."""
