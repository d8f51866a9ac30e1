"""Options that several commands share: single options as type aliases, and groups as dataclasses to inherit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer

from fewsight.cli.detector_options import split_comma_list
from fewsight.config.detector import DetectorConfig, LayoutName, ResizeMode
from fewsight.config.model import ModelConfig, Preprocessing
from fewsight.config.settings import Settings, load_config_fields
from fewsight.core.anomaly import DEFAULT_ANOMALY_THRESHOLD
from fewsight.core.errors import FewsightError

Number = TypeVar("Number", int, float)

_PREPROCESSING_PANEL = "Preprocessing, for a model without metadata"
_MODEL_PANEL = "Model"
_CLASSIFICATION_PANEL = "Classification"
_PIPELINE_PANEL = "Pipeline"
_INSPECTION_PANEL = "Inspection"
_DETECTOR_PANEL = "ONNX detector of --find (defaults come from the file and its layout)"

_GALLERY_OPTION = typer.Option("--gallery", help="A directory with a subdirectory of images for each class.")
GalleryOption = Annotated[Path, _GALLERY_OPTION]
OptionalGalleryOption = Annotated[Path | None, _GALLERY_OPTION]
StateOption = Annotated[
    Path | None,
    typer.Option(
        "--state",
        help="The directory for unknown objects, snapshots and saved settings. "
        "The daemon has a default for each gallery.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
OutputOption = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
AnomalyThresholdOption = Annotated[
    float,
    typer.Option(
        "--anomaly-threshold",
        help="The anomaly score, from 0 to 1, above which an object is anomalous. Higher flags less.",
        rich_help_panel=_INSPECTION_PANEL,
    ),
]
TrainingSeedOption = Annotated[int, typer.Option("--seed", min=0, max=2**31, help="Random seed.")]


def parse_numbers(text: str, flag: str, number_type: type[Number]) -> tuple[Number, ...]:
    """Parse the value of `flag`: `1,2,3`, a list literal such as `[1, 2, 3]`, or a size such as `1x2`."""
    try:
        numbers = tuple(map(number_type, text.lower().strip("[]() ").replace(",", " ").replace("x", " ").split()))
    except ValueError:
        numbers = ()
    if not numbers:
        expected = "integers" if number_type is int else "numbers"
        raise FewsightError(f"{flag} expects comma-separated {expected}, got {text!r}")
    return numbers


def parse_size(text: str, flag: str) -> tuple[int, int]:
    """Return (width, height). A single number is a square."""
    dimensions = parse_numbers(text, flag, int)
    if len(dimensions) > 2 or min(dimensions) < 1:
        raise FewsightError(f"{flag} expects SIZE or WIDTHxHEIGHT, such as 224 or 256x192, got {text!r}")
    return dimensions[0], dimensions[-1]


@dataclass(kw_only=True)
class PreprocessingOptions:
    mean: Annotated[
        str | None,
        typer.Option(
            "--mean",
            help="Subtracted from pixels scaled to 0-1, such as 0.485,0.456,0.406.",
            rich_help_panel=_PREPROCESSING_PANEL,
        ),
    ] = None
    std: Annotated[
        str | None,
        typer.Option(
            "--std", help="The divisor after --mean, such as 0.229,0.224,0.225.", rich_help_panel=_PREPROCESSING_PANEL
        ),
    ] = None
    input_size: Annotated[
        str | None,
        typer.Option(
            "--input-size", help="224 or 256x192, if the model's is dynamic.", rich_help_panel=_PREPROCESSING_PANEL
        ),
    ] = None
    channel_order: Annotated[
        Literal["rgb", "bgr"], typer.Option("--channel-order", rich_help_panel=_PREPROCESSING_PANEL)
    ] = "rgb"
    output_name: Annotated[
        str | None,
        typer.Option(
            "--output-name", help="The embedding output, if there are several.", rich_help_panel=_PREPROCESSING_PANEL
        ),
    ] = None

    def create_preprocessing(self) -> Preprocessing | None:
        """Return None if every option has its default."""
        if (self.mean, self.std, self.input_size, self.output_name) == (None,) * 4 and self.channel_order == "rgb":
            return None
        if self.mean is None or self.std is None:
            raise FewsightError("the preprocessing options require both --mean and --std")
        return Preprocessing(
            mean=parse_numbers(self.mean, "--mean", float),
            std=parse_numbers(self.std, "--std", float),
            size=parse_size(self.input_size, "--input-size") if self.input_size else None,
            channel_order=self.channel_order,
            output=self.output_name,
        )


@dataclass(kw_only=True)
class ModelOptions(PreprocessingOptions):
    model_name: Annotated[
        str,
        typer.Option(
            "--model", help="fast, default, accurate, large, stock, or an ONNX file.", rich_help_panel=_MODEL_PANEL
        ),
    ] = "default"
    device: Annotated[
        Literal["auto", "cpu", "cuda", "tensorrt"], typer.Option("--device", rich_help_panel=_MODEL_PANEL)
    ] = "auto"

    def create_model_config(self) -> ModelConfig:
        return ModelConfig(self.model_name, self.create_preprocessing(), self.device)


@dataclass(kw_only=True)
class ClassifierOptions(ModelOptions):
    miss_cost: Annotated[
        float,
        typer.Option(
            "--miss-cost",
            help="The cost of a missed unknown object, relative to a known object classified as unknown.",
            rich_help_panel=_CLASSIFICATION_PANEL,
        ),
    ] = 1.0
    calibrator_path: Annotated[
        Path | None,
        typer.Option("--calibrator", help="A file from `train calibrator`.", rich_help_panel=_CLASSIFICATION_PANEL),
    ] = None


def _create_detector_option(flag: str, help_text: str) -> Any:
    return typer.Option(flag, help=help_text, rich_help_panel=_DETECTOR_PANEL)


@dataclass(kw_only=True)
class OnnxDetectorOptions:
    find_threshold: Annotated[
        float | None, _create_detector_option("--find-threshold", "The minimum score of a new object.")
    ] = None
    find_nms_iou: Annotated[
        float | None,
        _create_detector_option("--find-nms-iou", "The IoU above which the box with the lower score is removed."),
    ] = None
    find_classes: Annotated[
        str | None,
        _create_detector_option("--find-classes", "Comma-separated names or indices of the classes to keep."),
    ] = None
    find_labels: Annotated[
        str | None, _create_detector_option("--find-labels", "Comma-separated names of all classes, in order.")
    ] = None
    find_layout: Annotated[
        LayoutName | None, _create_detector_option("--find-layout", "The meaning of the outputs.")
    ] = None
    find_input_size: Annotated[
        str | None, _create_detector_option("--find-input-size", "640 or 640x480, if the graph's is dynamic.")
    ] = None
    find_resize: Annotated[
        ResizeMode | None,
        _create_detector_option("--find-resize", "letterbox centers the frame; pad puts it at the top left."),
    ] = None
    find_mean: Annotated[
        str | None, _create_detector_option("--find-mean", "Subtracted from pixels scaled to 0-1.")
    ] = None
    find_std: Annotated[
        str | None,
        _create_detector_option("--find-std", "The divisor after --find-mean. 0.00392157 gives pixels of 0-255."),
    ] = None
    find_channel_order: Annotated[
        Literal["rgb", "bgr"] | None, _create_detector_option("--find-channel-order", "That of the graph's input.")
    ] = None

    def create_detector_config(self) -> DetectorConfig:
        return DetectorConfig(
            layout=self.find_layout,
            input_size=parse_size(self.find_input_size, "--find-input-size") if self.find_input_size else None,
            resize=self.find_resize,
            mean=parse_numbers(self.find_mean, "--find-mean", float) if self.find_mean else None,
            std=parse_numbers(self.find_std, "--find-std", float) if self.find_std else None,
            channel_order=self.find_channel_order,
            threshold=self.find_threshold,
            nms_iou=self.find_nms_iou,
            labels=tuple(split_comma_list(self.find_labels or "")) or None,
            classes=tuple(split_comma_list(self.find_classes or "")) or None,
        )


@dataclass(kw_only=True)
class PipelineOptions(OnnxDetectorOptions, ClassifierOptions):
    """Each command declares `--gallery` itself, because only some require it."""

    detector_name: Annotated[
        str,
        typer.Option(
            "--find",
            help="The detector: frame (the full frame is one object), objects (for conveyors and trays), "
            "motion (for a fixed camera and the smallest CPUs) or DETECTOR.onnx.",
            rich_help_panel=_PIPELINE_PANEL,
        ),
    ] = "frame"
    config_path: Annotated[
        Path | None,
        typer.Option(
            "--config", help="A TOML file of cameras, regions, stations and sinks.", rich_help_panel=_PIPELINE_PANEL
        ),
    ] = None
    use_gate: Annotated[
        bool,
        typer.Option(
            "--gate/--no-gate",
            help="Reuse the embedding of an unchanged crop, and the detections of an unchanged frame.",
            rich_help_panel=_PIPELINE_PANEL,
        ),
    ] = True
    is_inspected: Annotated[
        bool,
        typer.Option(
            "--inspect",
            help="Compare each known object with its class's images, and flag damage.",
            rich_help_panel=_INSPECTION_PANEL,
        ),
    ] = False
    anomaly_threshold: AnomalyThresholdOption = DEFAULT_ANOMALY_THRESHOLD
    state_directory: StateOption = None

    def create_settings(self, gallery_directory: Path) -> Settings:
        return Settings(
            gallery=gallery_directory,
            model=self.create_model_config(),
            find=self.detector_name,
            detector=self.create_detector_config(),
            state=self.state_directory,
            miss_cost=self.miss_cost,
            calibrator=self.calibrator_path,
            gate=self.use_gate,
            inspect=self.is_inspected,
            anomaly_threshold=self.anomaly_threshold,
            **load_config_fields(self.config_path),
        )
