"""Bindings for the CUDA driver API, whose ABI is the same for CUDA 12, CUDA 13 and Jetson."""

import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fewsight.core.errors import FewsightError

_DRIVER_LIBRARY = "libcuda.so.1"
_DEVICE_INDEX = 0  # CUDA_VISIBLE_DEVICES selects the GPU.
_MAX_NAME_LENGTH = 256
_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
_CONTEXT_BLOCKING_SYNC = 0x4
_STREAM_NON_BLOCKING = 0x1
_CAPTURE_MODE_THREAD_LOCAL = 1  # Other threads may use the GPU during a capture.


class DriverNotFoundError(FewsightError):
    """The host has no NVIDIA driver."""


class CudaError(FewsightError):
    """A driver call failed."""


@dataclass(frozen=True)
class GpuInfo:
    """`driver_cuda_version` is the newest CUDA version that the driver supports. Versions are (major, minor)."""

    name: str
    compute_capability: tuple[int, int]
    driver_cuda_version: tuple[int, int]


@functools.cache
def _load_driver(library_name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(library_name)
    except OSError as error:
        raise DriverNotFoundError(f"no NVIDIA driver was found ({error})") from error


def _call_driver(function_name: str, *arguments: Any) -> None:
    """Call a driver function with the GIL released, and raise CudaError if it fails."""
    driver = _load_driver(_DRIVER_LIBRARY)
    status = getattr(driver, function_name)(*arguments)
    if status:
        error_name, description = ctypes.c_char_p(), ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(error_name))
        driver.cuGetErrorString(status, ctypes.byref(description))
        details = b": ".join(filter(None, (error_name.value, description.value))).decode()
        raise CudaError(f"{function_name} failed with status {status} ({details})")


def _query_integer(function_name: str, *arguments: Any) -> int:
    result = ctypes.c_int()
    _call_driver(function_name, ctypes.byref(result), *arguments)
    return result.value


def query_gpu() -> GpuInfo:
    """Describe the first visible GPU. ONNX Runtime's GPU wheel lists CUDA as available on any host.

    Raises:
        DriverNotFoundError: The host has no NVIDIA driver.
        CudaError: The driver is installed but fails, or exposes no GPU.
    """
    _call_driver("cuInit", 0)
    device = _query_integer("cuDeviceGet", _DEVICE_INDEX)
    name = ctypes.create_string_buffer(_MAX_NAME_LENGTH)
    _call_driver("cuDeviceGetName", name, len(name), device)
    major, minor = (
        _query_integer("cuDeviceGetAttribute", attribute, device)
        for attribute in (_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, _ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    )
    version = _query_integer("cuDriverGetVersion")  # 1000 * major + 10 * minor
    return GpuInfo(name.value.decode(errors="replace"), (major, minor), (version // 1000, version % 1000 // 10))


def _create_handle(function_name: str, *arguments: Any) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call_driver(function_name, ctypes.byref(handle), *arguments)
    return handle


@functools.cache
def _retain_primary_context() -> ctypes.c_void_p:
    """Return the context that ONNX Runtime also uses, set to sleep instead of spin while it waits for the GPU."""
    device = _query_integer("cuDeviceGet", _DEVICE_INDEX)
    _call_driver("cuDevicePrimaryCtxSetFlags_v2", device, _CONTEXT_BLOCKING_SYNC)
    return _create_handle("cuDevicePrimaryCtxRetain", device)


def _activate_context() -> None:
    _call_driver("cuCtxSetCurrent", _retain_primary_context())


def _release_with(owner: object, function_name: str, handle: ctypes.c_void_p) -> None:
    """Release `handle` when `owner` is garbage-collected."""

    def release_handle() -> None:
        _activate_context()
        _call_driver(function_name, handle)

    weakref.finalize(owner, release_handle).atexit = False


def allocate_pinned_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return a zeroed array in page-locked host memory, which the GPU copies asynchronously."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    _activate_context()
    pointer = _create_handle("cuMemAllocHost_v2", ctypes.c_size_t(byte_count))
    buffer = ctypes.cast(pointer, ctypes.POINTER(ctypes.c_byte * byte_count)).contents
    _release_with(buffer, "cuMemFreeHost", pointer)
    array = np.ndarray(shape, dtype, memoryview(buffer))
    array.fill(0)
    return array


class CudaGraph:
    """A captured sequence of copies and kernels on fixed addresses."""

    def __init__(self, graph: ctypes.c_void_p) -> None:
        _release_with(self, "cuGraphDestroy", graph)
        self.executable = _create_handle("cuGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0))
        _release_with(self, "cuGraphExecDestroy", self.executable)


class CudaStream:
    """An ordered queue of GPU work. It is never destroyed, because it must outlive the session that uses it."""

    def __init__(self) -> None:
        _activate_context()
        self.handle = _create_handle("cuStreamCreate", _STREAM_NON_BLOCKING)

    def upload(self, source: np.ndarray, device_pointer: int) -> None:
        """Enqueue a copy from a pinned array."""
        pointers = ctypes.c_uint64(device_pointer), ctypes.c_void_p(source.ctypes.data)
        _call_driver("cuMemcpyHtoDAsync_v2", *pointers, ctypes.c_size_t(source.nbytes), self.handle)

    def download(self, device_pointer: int, destination: np.ndarray) -> None:
        """Enqueue a copy into a pinned array."""
        pointers = ctypes.c_void_p(destination.ctypes.data), ctypes.c_uint64(device_pointer)
        _call_driver("cuMemcpyDtoHAsync_v2", *pointers, ctypes.c_size_t(destination.nbytes), self.handle)

    def synchronize(self) -> None:
        _call_driver("cuStreamSynchronize", self.handle)

    def capture_graph(self, enqueue_work: Callable[[], None]) -> CudaGraph:
        """Record the work that `enqueue_work` puts on this stream, without running it."""
        _call_driver("cuStreamBeginCapture_v2", self.handle, _CAPTURE_MODE_THREAD_LOCAL)
        graph = ctypes.c_void_p()
        try:
            enqueue_work()
        finally:
            _call_driver("cuStreamEndCapture", self.handle, ctypes.byref(graph))
        return CudaGraph(graph)

    def run_graph(self, graph: CudaGraph) -> None:
        """Launch `graph` from any thread, and sleep until it completes."""
        _activate_context()
        _call_driver("cuGraphLaunch", graph.executable, self.handle)
        self.synchronize()
