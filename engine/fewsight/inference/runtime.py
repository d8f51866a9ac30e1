"""The only module that imports ONNX Runtime, so that its telemetry is always off."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read at import; the API switch can come too late.

import onnxruntime

from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Size
from fewsight.inference.metadata import INPUT_NAME, OUTPUT_NAME

if TYPE_CHECKING:
    import onnx

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
TENSORRT_PROVIDER = "TensorrtExecutionProvider"
VERSION: str = onnxruntime.__version__
CUDA_VERSION: str = getattr(onnxruntime, "cuda_version", None) or ""  # Empty in CPU builds and in JetPack 6's.
_LOG_SEVERITY_FATAL = 4

ProviderConfig = tuple[str, dict[str, str]]
Session: TypeAlias = onnxruntime.InferenceSession
RunOptions = onnxruntime.RunOptions
OrtValue = onnxruntime.OrtValue
get_available_providers = onnxruntime.get_available_providers


@dataclass(frozen=True)
class ModelSignature:
    """The shapes that a model declares.

    Attributes:
        input_size: (width, height) of one image.
        batch_dimension: The fixed batch size, or the name of the dynamic batch axis if it has one.
        has_static_outputs: Whether each output has a batch axis, and a shape that is independent of the pixels.
    """

    input_size: Size
    batch_dimension: int | str | None
    has_static_outputs: bool

    @property
    def fixed_batch_size(self) -> int | None:
        return self.batch_dimension if isinstance(self.batch_dimension, int) else None


def create_session(
    model: Path | str | bytes,
    providers: Sequence[ProviderConfig] = ((CPU_PROVIDER, {}),),
    threads: int = 1,
    *,
    optimize: bool = True,
    dimension_overrides: Mapping[str, int] | None = None,
) -> Session:
    """Load a model on the first of `providers`. The others only run the operators that it lacks.

    `dimension_overrides` fixes symbolic dimensions by name, so that shape computations are constant-folded.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _LOG_SEVERITY_FATAL  # Errors are raised, so logging would duplicate them.
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Spin within a run, never between runs.
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for dimension_name, size in (dimension_overrides or {}).items():
        options.add_free_dimension_override_by_name(dimension_name, size)
    try:
        session = Session(model, options, list(providers), enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        model_name = "the model" if isinstance(model, bytes) else str(model)
        raise FewsightError(_describe_load_error(model_name, str(error))) from error
    requested_provider = providers[0][0]
    if session.get_providers()[0] != requested_provider:  # It falls back to the CPU without raising.
        raise FewsightError(f"{requested_provider} failed to initialize")
    session.disable_fallback()
    return session


def _describe_load_error(model_name: str, message: str) -> str:
    if match := re.search(r"Opset (\d+) is under development.*?domain (\S+) is till opset (\d+)", message, re.DOTALL):
        opset, domain, max_opset = match.groups()
        return (
            f"{model_name} uses {domain} opset {opset}, but ONNX Runtime {VERSION} supports up to opset {max_opset}. "
            f"Export the model again for that opset (fewsight export --opset {max_opset}), or upgrade ONNX Runtime."
        )
    if match := re.search(r"Unsupported model IR version: (\d+), max supported IR version: (\d+)", message):
        ir_version, max_ir_version = match.groups()
        return (
            f"{model_name} has ONNX IR version {ir_version}, but ONNX Runtime {VERSION} supports up to version "
            f"{max_ir_version}. Export the model again for an older opset (fewsight export --opset), save it with "
            f"ir_version={max_ir_version}, or upgrade ONNX Runtime."
        )
    return f"ONNX Runtime cannot load {model_name} as a model: {message}"


def read_model_metadata(path: Path) -> Mapping[str, str]:
    """Return the key-value metadata of an ONNX file."""
    return create_session(path, optimize=False).get_modelmeta().custom_metadata_map


def read_signature(session: Session, path: Path, output_names: Sequence[str]) -> ModelSignature:
    """Validate the model's input and `output_names`. `path` is for error messages."""
    inputs = session.get_inputs()
    match [(value.name, value.type, value.shape) for value in inputs]:
        case [(name, "tensor(uint8)", [batch_size, int(height), int(width), 3])] if name == INPUT_NAME:
            pass
        case _:
            actual = ", ".join(f"{value.name}: {value.type} {value.shape}" for value in inputs)
            raise FewsightError(
                f"{path} must have one input, {INPUT_NAME}: tensor(uint8) [n, height, width, 3] with a fixed height "
                f"and width; it has {actual}"
            )
    shapes = {value.name: value.shape for value in session.get_outputs()}
    if missing_names := [name for name in output_names if name not in shapes]:
        raise FewsightError(f"{path} has no output named {', '.join(missing_names)}; it has {', '.join(shapes)}")
    has_static_outputs = all(
        # The file format fixes the shape of the embeddings, whatever the graph declares.
        name == OUTPUT_NAME or (shapes[name][:1] == [batch_size] and all(isinstance(n, int) for n in shapes[name][1:]))
        for name in output_names
    )
    return ModelSignature((width, height), batch_size, has_static_outputs)


def preload_gpu_libraries() -> str:
    """Load CUDA and cuDNN from their pip wheels or the system. Returns the first load error, or an empty string."""
    if not hasattr(onnxruntime, "preload_dlls"):  # JetPack 6's ONNX Runtime 1.19 links the system's libraries.
        return ""
    with redirect_stdout(io.StringIO()) as report:  # It prints its errors, which would corrupt JSON output.
        onnxruntime.preload_dlls()
    return report.getvalue().partition("\n")[0]


def convert_to_fp16(model: "onnx.ModelProto") -> "onnx.ModelProto":
    """Return the model with fp16 weights and activations, and unchanged input and output types."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(model, keep_io_types=True)
