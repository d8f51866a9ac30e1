"""Backends run a model on a device. Embedders and detectors share them."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.inference.backends.base import Backend
from fewsight.inference.backends.cpu import CpuBackend
from fewsight.inference.backends.cuda import create_cuda_backend
from fewsight.inference.backends.cuda_driver import DriverNotFoundError
from fewsight.inference.backends.gpu_requirements import has_nvidia_hardware

__all__ = ["DEVICES", "Backend", "create_backend"]

DEVICES = ("auto", "cpu", "cuda", "tensorrt")

log = logging.getLogger(__name__)


def create_backend(
    path: Path, output_names: Sequence[str], *, device: str, threads: int = 1, low_latency: bool = False
) -> Backend:
    """Load a model on a device.

    Args:
        path: An ONNX file whose one input, `images`, is uint8 RGB of shape (n, height, width, 3).
        output_names: The outputs that `run` returns. They need no batch axis if n is fixed at 1.
        device: One of DEVICES. `auto` uses CUDA, or else the CPU, with a warning if the host has an NVIDIA GPU.
        threads: CPU threads for each `run` call.
        low_latency: Whether `run(is_idle=True)` may use several CPU cores, at the cost of a second session.

    Raises:
        FewsightError: The model is invalid, or the requested device is unusable.
    """
    if device not in DEVICES:
        raise FewsightError(f"the device is {device!r}; use one of {', '.join(DEVICES)}")
    # Loaded first, so that an invalid model is not reported as a GPU error.
    cpu_backend = CpuBackend(path, output_names, threads=threads, low_latency=low_latency)
    if device != "cpu":
        try:
            return create_cuda_backend(cpu_backend, use_tensorrt=device == "tensorrt")
        except FewsightError as error:
            if device != "auto":
                raise FewsightError(
                    f"--device {device} failed: {error}. To run without a GPU, use --device cpu."
                ) from error
            if not isinstance(error, DriverNotFoundError) or has_nvidia_hardware():
                log.warning("%s runs on the CPU, because the GPU is unusable: %s", path.name, error)
    return cpu_backend
