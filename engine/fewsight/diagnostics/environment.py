"""Checks of the installation. Each imports its library itself, because the import is what may fail."""

import importlib
import importlib.metadata
import platform
from collections.abc import Callable, Iterator, Sequence

from fewsight.diagnostics.results import REINSTALL_REMEDY, CheckProblem, CheckResult, run_check
from fewsight.utils.cache_paths import get_cache_root
from fewsight.utils.filesystem import ensure_writable_directory

# Each group of wheels writes the same files: the last one installed wins, and uninstalling one breaks the others.
_RUNTIME_WHEELS = ("onnxruntime-gpu", "onnxruntime", "onnxruntime-openvino", "onnxruntime-directml")
_OPENCV_WHEELS = ("opencv-python-headless", "opencv-python", "opencv-contrib-python-headless", "opencv-contrib-python")
_EXPECTED_RUNTIME = "only one: onnxruntime-gpu on x86-64 Linux, JetPack's wheel on a Jetson, onnxruntime elsewhere"
_EXPECTED_OPENCV = "only opencv-python-headless"


def check_environment() -> Iterator[CheckResult]:
    yield run_check("Python", _describe_python)
    yield _check_exclusive_wheels("ONNX Runtime", _RUNTIME_WHEELS, _EXPECTED_RUNTIME, _get_runtime_version)
    yield _check_exclusive_wheels("OpenCV", _OPENCV_WHEELS, _EXPECTED_OPENCV, lambda: _get_module_version("cv2"))
    yield run_check("PyAV", lambda: _get_module_version("av"))
    yield run_check("Numba", _check_numba, "Run `pip install --upgrade numba`, which also installs a compatible NumPy.")
    yield run_check("C++ extension", _check_extensions, f"It needs a C++17 compiler. {REINSTALL_REMEDY}")
    yield run_check("cache", _check_cache)


def _check_exclusive_wheels(
    name: str, wheels: Sequence[str], expected_wheel: str, get_version: Callable[[], str]
) -> CheckResult:
    installed = [wheel for wheel in wheels if any(importlib.metadata.distributions(name=wheel))]
    remedy = (
        f"Run `pip uninstall {' '.join(installed)}`, then install {expected_wheel}."
        if installed
        else f"Install {expected_wheel}."
    )
    if len(installed) > 1:
        return CheckResult(name, "failed", f"{' and '.join(installed)} overwrite each other's files", remedy)
    return run_check(name, get_version, remedy)


def _get_module_version(module_name: str) -> str:
    return importlib.import_module(module_name).__version__


def _describe_python() -> str:
    packages = f"fewsight {importlib.metadata.version('fewsight')} and NumPy {_get_module_version('numpy')}"
    return f"{platform.python_version()} on {platform.machine()}, with {packages}"


def _get_runtime_version() -> str:
    from fewsight.inference import runtime  # It disables telemetry before it imports ONNX Runtime.

    return runtime.VERSION


def _check_numba() -> str:
    import numba

    if (actual := numba.njit(lambda number: number + 1)(1)) != 2:
        raise ArithmeticError(f"compiled code computed 1 + 1 = {actual}")
    return numba.__version__


def _check_extensions() -> str:
    import numpy as np

    from fewsight.imaging import _ops
    from fewsight.imaging.image import DecodedImage

    importlib.import_module("fewsight.transport._zmq_batch")
    bgr_color, crop = (10, 20, 30), np.zeros((2, 2, 3), np.uint8)
    image = DecodedImage.from_bgr(np.full((4, 4, 3), bgr_color, np.uint8))
    _ops.crop_and_resize(image, image.full_box, crop)
    if not (crop == bgr_color[::-1]).all():
        raise ArithmeticError("crop_and_resize returned wrong pixels")
    return "works"


def _check_cache() -> str:
    cache_root = get_cache_root()
    if not ensure_writable_directory(cache_root):
        raise CheckProblem(
            "warning",
            f"cannot write in {cache_root}, so new entries go to the temporary directory, and may be lost at a reboot",
            "Set FEWSIGHT_CACHE to a directory that this user can write in.",
        )
    return str(cache_root)
