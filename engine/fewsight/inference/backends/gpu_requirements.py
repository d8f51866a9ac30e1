"""Check that the driver, the GPU and the libraries suit ONNX Runtime, and name the cause if they do not."""

import ctypes
import ctypes.util
import importlib.metadata
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.inference import runtime
from fewsight.inference.backends.cuda_driver import CudaError, DriverNotFoundError, GpuInfo, query_gpu

_MIN_DRIVER_RELEASES = {12: 525, 13: 580}  # By CUDA major version.
_MIN_COMPUTE_CAPABILITIES = {13: (7, 5)}
_TENSORRT_MAJOR_VERSION = 10
_TENSORRT_DISTRIBUTIONS = ("tensorrt", "tensorrt-cu12", "tensorrt-cu13")
_PCI_DEVICES_DIRECTORY = Path("/sys/bus/pci/devices")
_NVIDIA_PCI_VENDOR_ID = "0x10de"


def has_nvidia_hardware() -> bool:
    """Whether the PCI bus has an NVIDIA device. It is visible without a driver, and inside a container."""
    return any(path.read_text().strip() == _NVIDIA_PCI_VENDOR_ID for path in _PCI_DEVICES_DIRECTORY.glob("*/vendor"))


def check_gpu_requirements() -> GpuInfo:
    """Describe the GPU, or raise FewsightError with the cause and the remedy."""
    try:
        gpu = query_gpu()
    except DriverNotFoundError as error:
        raise DriverNotFoundError(
            f"{error}. Install the driver and check it with `nvidia-smi`; a container also needs `--gpus all`"
        ) from error
    except CudaError as error:
        raise FewsightError(
            f"{error}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and reboot after a driver update. "
            "On a Jetson, the user must be in the video and render groups"
        ) from error
    if runtime.CUDA_PROVIDER not in runtime.get_available_providers():
        raise FewsightError(
            "this ONNX Runtime has no GPU support. Uninstall onnxruntime, then reinstall onnxruntime-gpu"
        )
    if runtime.CUDA_VERSION:
        _check_cuda_version(gpu, int(runtime.CUDA_VERSION.partition(".")[0]))
    return gpu


def _check_cuda_version(gpu: GpuInfo, cuda_major: int) -> None:
    min_capability = _MIN_COMPUTE_CAPABILITIES.get(cuda_major, (0, 0))
    if gpu.compute_capability < min_capability:
        raise FewsightError(
            f"{gpu.name} has compute capability {_format_version(gpu.compute_capability)}, but this ONNX Runtime "
            f"uses CUDA {cuda_major}, which needs {_format_version(min_capability)} or higher. "
            f"Install a CUDA {cuda_major - 1} build of onnxruntime-gpu"
        )
    if gpu.driver_cuda_version[0] < cuda_major:
        release = _MIN_DRIVER_RELEASES.get(cuda_major)
        raise FewsightError(
            f"the NVIDIA driver supports CUDA {_format_version(gpu.driver_cuda_version)}, but this ONNX Runtime uses "
            f"CUDA {cuda_major}. Upgrade the driver{f' to release {release} or newer' if release else ''}, "
            f"or install a CUDA {gpu.driver_cuda_version[0]} build of onnxruntime-gpu"
        )


def describe_gpu_failure(error: Exception, gpu: GpuInfo, library_error: str) -> str:
    """Explain why a model failed to load or run. `library_error` is the result of `preload_gpu_libraries`."""
    if "no kernel image" in str(error) or "NoKernelImage" in str(error):
        return (
            f"ONNX Runtime {runtime.VERSION} has no kernels for compute capability "
            f"{_format_version(gpu.compute_capability)} ({gpu.name}). Install a build of onnxruntime-gpu for that GPU"
        )
    if library_error:
        return (
            f'{error}. {library_error}. Run `pip install ".[cuda]"` in the fewsight directory to install CUDA and cuDNN'
        )
    return str(error)


def get_tensorrt_version() -> int:
    """Return the version number of the TensorRT library that ONNX Runtime links, or raise FewsightError."""
    try:
        return ctypes.CDLL(f"libnvinfer.so.{_TENSORRT_MAJOR_VERSION}").getInferLibVersion()
    except OSError as error:
        installed_version = _find_installed_tensorrt()
        cause = f"TensorRT {installed_version} is installed" if installed_version else "TensorRT is not installed"
        raise FewsightError(
            f"ONNX Runtime needs TensorRT {_TENSORRT_MAJOR_VERSION} ({error}), and {cause}. Run `pip install "
            f'"tensorrt=={_TENSORRT_MAJOR_VERSION}.*"` and add its library directory to LD_LIBRARY_PATH, '
            "or use --device cuda"
        ) from error


def _find_installed_tensorrt() -> str | None:
    for name in _TENSORRT_DISTRIBUTIONS:
        for distribution in importlib.metadata.distributions(name=name):
            return distribution.version
    library_name = ctypes.util.find_library("nvinfer")
    return library_name and library_name.rpartition(".so.")[2]


def _format_version(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
