"""The parts of fewsight that require PyTorch: ONNX export and training."""

from fewsight_export.export.exporter import export_backbone, export_module

__all__ = ["export_backbone", "export_module"]
