"""The `export` command."""

import logging
from dataclasses import dataclass
from typing import Annotated

import typer

from fewsight.cli.extras import require_extra
from fewsight.cli.options import OutputOption, PreprocessingOptions, parse_size

_MIN_OPSET = 18  # The exporter's DEFAULT_OPSET, which cannot be imported without PyTorch.

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class ExportCommand(PreprocessingOptions):
    """Export a PyTorch backbone to one ONNX file for --model, or a Hugging Face detector for --find."""

    backbone: Annotated[str, typer.Argument(help="A timm name, a Hugging Face id, or FILE.py:NAME of a custom module.")]
    output_path: OutputOption
    size: Annotated[
        str | None, typer.Option("--size", help="The input size: 224 or 256x192.", show_default="the backbone's")
    ] = None
    opset: Annotated[
        int,
        typer.Option("--opset", min=_MIN_OPSET, help="The ONNX opset. Every supported ONNX Runtime loads the default."),
    ] = _MIN_OPSET

    def run(self) -> None:
        preprocessing, size = self.create_preprocessing(), parse_size(self.size, "--size") if self.size else None
        require_extra("export")
        from fewsight_export import export_backbone
        from fewsight_export.export.transformers_detector import export_transformers_detector, is_transformers_detector

        is_detector = is_transformers_detector(self.backbone)
        export_model = export_transformers_detector if is_detector else export_backbone
        error = export_model(self.backbone, self.output_path, size=size, preprocessing=preprocessing, opset=self.opset)
        megabytes = self.output_path.stat().st_size / 1e6
        log.info("wrote %s (%.0f MB), which matches PyTorch to %.0e", self.output_path, megabytes, error)
        if is_detector:
            log.info("it is a detector; use it with --find %s", self.output_path)
