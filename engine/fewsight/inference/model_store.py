"""Resolve a preset name or a path to a self-describing ONNX file, and cache the models that are built."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fewsight.config.model import Preprocessing
from fewsight.core.errors import FewsightError
from fewsight.inference import runtime
from fewsight.inference.metadata import FORMAT_VERSION, ModelMetadata
from fewsight.inference.presets import LARGE_PRESET, PRESET_NAMES, PRESETS, TEMPLATE_PATH, build_preset
from fewsight.utils.cache_paths import get_cache_directory, get_cache_root, warn_once
from fewsight.utils.filesystem import write_atomically

if TYPE_CHECKING:
    import onnx

# Increment a version when the same inputs would build a different graph.
_PRESET_BUILD_VERSION = 1
_WRAPPER_BUILD_VERSION = 2
_FP16_BUILD_VERSION = 1

_CACHE_SUBDIRECTORY = "models"
_CACHE_KEY_LENGTH = 12
_DIGEST_LENGTH = 32
_READ_CHUNK_BYTES = 2**20


class ModelFile(NamedTuple):
    path: Path
    digest: str


def resolve_model_file(name: str, preprocessing: Preprocessing | None = None) -> ModelFile:
    """Return the ONNX file for a preset or a path. With `preprocessing`, the file is wrapped in it.

    For `large`, it is the file of the first of its two models.
    """
    if name in PRESET_NAMES and preprocessing:
        raise FewsightError(f"the {name} model includes its preprocessing; omit --mean and --std")
    if name == LARGE_PRESET:
        name = "default"
    if name in PRESETS:
        build_inputs = f"{_PRESET_BUILD_VERSION} {compute_file_digest(TEMPLATE_PATH)} {PRESETS[name].cache_key}"
        return get_or_build_model(name, build_inputs, lambda: build_preset(name))
    path = Path(name).expanduser()
    if not path.is_file():
        raise FewsightError(
            f"no model at {path}. Specify an ONNX file or one of: {', '.join(PRESET_NAMES)}. "
            f"To use a timm or Hugging Face backbone, first run: fewsight export {name} -o model.onnx"
        )
    digest = compute_file_digest(path)
    if preprocessing is None:
        return ModelFile(path, digest)
    build_inputs = f"{_WRAPPER_BUILD_VERSION} {digest} {preprocessing}"
    return get_or_build_model("wrapped", build_inputs, lambda: _build_wrapper(path, preprocessing))


def includes_preprocessing(name: str) -> bool:
    """Whether `name` is a preset or a self-describing ONNX file."""
    if name in PRESET_NAMES:
        return True
    return ModelMetadata.from_metadata(runtime.read_model_metadata(resolve_model_file(name).path)) is not None


def get_fp16_model(path: Path) -> Path:
    """Return the cached fp16 conversion of a model."""

    def convert_model() -> "onnx.ModelProto":
        import onnx

        return runtime.convert_to_fp16(onnx.load(path, format="protobuf"))

    return get_or_build_model("fp16", f"{_FP16_BUILD_VERSION} {compute_file_digest(path)}", convert_model).path


def compute_file_digest(path: Path) -> str:
    """Return the truncated SHA-256 digest of a file, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_READ_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()[:_DIGEST_LENGTH]


def get_or_build_model(name: str, build_inputs: str, build_model: Callable[[], "onnx.ModelProto"]) -> ModelFile:
    """Return the cached result of `build_model`. It is called if `build_inputs` is new or the file is damaged."""
    cache_key = hashlib.sha256(f"{FORMAT_VERSION} {build_inputs}".encode()).hexdigest()[:_CACHE_KEY_LENGTH]
    # The name ends in the content's digest, because ONNX Runtime loads damaged weights without an error.
    file_prefix = f"{name}-{cache_key}-"
    # The two directories differ if the cache is read-only. It still serves the models that it holds.
    if model_file := _find_intact_model(get_cache_root() / _CACHE_SUBDIRECTORY, file_prefix):
        return model_file
    writable_directory = get_cache_directory(_CACHE_SUBDIRECTORY)
    if model_file := _find_intact_model(writable_directory, file_prefix):
        return model_file
    content = build_model().SerializeToString()
    digest = hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]
    path = writable_directory / f"{file_prefix}{digest}.onnx"
    write_atomically(path, content)
    return ModelFile(path, digest)


def _find_intact_model(directory: Path, file_prefix: str) -> ModelFile | None:
    with suppress(OSError):
        for path in sorted(directory.glob(f"{file_prefix}*.onnx")):
            if path.stem.endswith(digest := compute_file_digest(path)):
                return ModelFile(path, digest)
            warn_once(f"{path} is damaged, and will be built again")
            path.unlink()
    return None


def _build_wrapper(path: Path, preprocessing: Preprocessing) -> "onnx.ModelProto":
    # Imported here because a start from the cache needs neither.
    import onnx

    from fewsight.inference.graph_transforms import wrap_network

    # Loading the original first makes a load error name that file, and not its wrapper in the cache.
    if ModelMetadata.from_metadata(runtime.read_model_metadata(path)):
        raise FewsightError(f"{path} includes its preprocessing; omit --mean and --std")
    return wrap_network(onnx.load(path, format="protobuf"), preprocessing, origin=path.name)
