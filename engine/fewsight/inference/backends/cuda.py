"""Run a model on an NVIDIA GPU."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.imaging import _ops
from fewsight.inference import runtime
from fewsight.inference.backends.base import ImageBatch, ModelOutputs
from fewsight.inference.backends.cpu import CpuBackend
from fewsight.inference.backends.cuda_driver import GpuInfo
from fewsight.inference.backends.cuda_slots import EagerSlot, GraphSlot, Slot
from fewsight.inference.backends.gpu_requirements import (
    check_gpu_requirements,
    describe_gpu_failure,
    get_tensorrt_version,
)
from fewsight.inference.backends.self_check import create_check_images, verify_outputs
from fewsight.inference.model_store import compute_file_digest, get_fp16_model
from fewsight.utils.cache_paths import get_cache_directory

Precision = Literal["fp16", "fp32"]

# A CUDA graph has one shape, so a batch is padded to the smallest free slot. The largest size is double-buffered.
SLOT_BATCH_SIZES = (1, 4, 16, 16)
_BATCH_TIMEOUT_S = 0.01  # Several decodes, so that a burst forms one batch.

log = logging.getLogger(__name__)


class CudaBackend:
    """Runs each batch on the smallest free slot that holds it. Slots have separate streams, so batches overlap."""

    batch_timeout_s = _BATCH_TIMEOUT_S
    is_accelerated = True

    def __init__(self, name: str, slots: Sequence[Slot]) -> None:
        batch_sizes = [len(slot.images) for slot in slots]
        self.name = name
        self.max_batch_size = max(batch_sizes)
        self.concurrency = batch_sizes.count(self.max_batch_size)
        self._free_slots = list(slots)
        self._slot_released = threading.Condition()

    def run(self, images: ImageBatch, *, is_idle: bool = False) -> ModelOutputs:
        if not 0 < len(images) <= self.max_batch_size:
            raise ValueError(f"a batch must have 1 to {self.max_batch_size} images, got {len(images)}")
        slot = self._acquire_slot(len(images))
        try:
            return _run_on_slot(slot, images)
        finally:
            with self._slot_released:
                self._free_slots.append(slot)
                self._slot_released.notify_all()

    def _acquire_slot(self, image_count: int) -> Slot:
        with self._slot_released:
            while not (candidates := [slot for slot in self._free_slots if len(slot.images) >= image_count]):
                self._slot_released.wait()
            slot = min(candidates, key=lambda candidate: len(candidate.images))
            self._free_slots.remove(slot)
            return slot


def _run_on_slot(slot: Slot, images: ImageBatch) -> ModelOutputs:
    image_count = len(images)
    if isinstance(images, np.ndarray):
        slot.images[:image_count] = images
    else:
        _ops.stack_images(images, slot.images)
    # Without padding nothing is sliced, because a detector's outputs may have no batch axis.
    rows = slice(image_count if image_count < len(slot.images) else None)
    return {name: output[rows].copy() for name, output in slot.execute().items()}


def create_cuda_backend(reference: CpuBackend, *, use_tensorrt: bool = False) -> CudaBackend:
    """Load the model of `reference` on the GPU, and verify that the outputs of both match.

    It uses fp16 and CUDA graphs where the model supports them, and logs each fallback with its reason.

    Raises:
        FewsightError: The GPU is unusable, or the model fails on it even in fp32.
    """
    gpu = check_gpu_requirements()
    tensorrt_version = get_tensorrt_version() if use_tensorrt else None
    library_error = runtime.preload_gpu_libraries()
    try:
        return _BackendBuilder(reference, gpu, tensorrt_version).build()
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise FewsightError(describe_gpu_failure(error, gpu, library_error)) from error


class _BackendBuilder:
    def __init__(self, reference: CpuBackend, gpu: GpuInfo, tensorrt_version: int | None) -> None:
        self._path, self._output_names, self._signature = reference.path, reference.output_names, reference.signature
        self._gpu, self._tensorrt_version = gpu, tensorrt_version
        self._check_images = create_check_images(self._signature.input_size)
        self._expected = [reference.run([image]) for image in self._check_images]
        fixed_size = self._signature.fixed_batch_size or (None if self._signature.has_static_outputs else 1)
        self._batch_sizes = (fixed_size, fixed_size) if fixed_size else SLOT_BATCH_SIZES

    def build(self) -> CudaBackend:
        try:
            return self._build_with_precision("fp16")
        except Exception as error:  # ONNX Runtime's errors share no base class.
            fp16_error = str(error)
        backend = self._build_with_precision("fp32")
        log.warning("%s runs in fp32, because fp16 failed: %s", self._path.name, fp16_error)
        return backend

    def _build_with_precision(self, precision: Precision) -> CudaBackend:
        if self._tensorrt_version:
            log.info("loading TensorRT engines, which take minutes to build the first time")
            slots = self._create_slots(lambda size: self._create_tensorrt_slot(precision, size))
            return CudaBackend(f"{runtime.TENSORRT_PROVIDER} ({precision})", slots)
        path = get_fp16_model(self._path) if precision == "fp16" else self._path
        graph_error = "the shapes of its outputs vary"
        if self._signature.has_static_outputs:
            try:
                slots = self._create_slots(lambda size: GraphSlot(path, self._signature, self._expected[0], size))
                return CudaBackend(f"{runtime.CUDA_PROVIDER} ({precision}, CUDA graphs)", slots)
            except Exception as error:  # ONNX Runtime's errors share no base class.
                graph_error = str(error)
        slots = self._create_slots(lambda size: EagerSlot(path, self._signature, self._output_names, size))
        log.info("%s runs without CUDA graphs: %s", self._path.name, graph_error)
        return CudaBackend(f"{runtime.CUDA_PROVIDER} ({precision})", slots)

    def _create_tensorrt_slot(self, precision: Precision, batch_size: int) -> Slot:
        # An engine is only valid for one model, shape, precision, GPU and set of library versions.
        gpu_name = "".join(filter(str.isalnum, self._gpu.name))
        key = (
            compute_file_digest(self._path),
            batch_size,
            precision,
            gpu_name,
            runtime.VERSION,
            self._tensorrt_version,
        )
        options = {
            "trt_fp16_enable": str(precision == "fp16"),
            "trt_engine_cache_enable": "True",
            "trt_engine_cache_path": str(get_cache_directory(f"tensorrt/{'-'.join(map(str, key))}")),
        }
        return EagerSlot(self._path, self._signature, self._output_names, batch_size, options)

    def _create_slots(self, create_slot: Callable[[int], Slot]) -> list[Slot]:
        slots = []
        for batch_size in self._batch_sizes:
            slots.append(create_slot(batch_size))
            self._verify_slot(slots[-1])
        return slots

    def _verify_slot(self, slot: Slot) -> None:
        """Run every check image, and fill every position in the batch. This also warms the slot up."""
        batch_size, image_count = len(slot.images), len(self._check_images)
        for start in range(0, image_count, batch_size):
            image_indices = np.arange(start, start + batch_size) % image_count
            outputs = _run_on_slot(slot, self._check_images[image_indices])
            for position, image_index in enumerate(image_indices):
                rows = slice(position, position + 1) if batch_size > 1 else slice(None)
                verify_outputs({name: output[rows] for name, output in outputs.items()}, self._expected[image_index])
