"""The hardware's ceilings: reduced JPEG decoding and the model, without sockets, resizing or classification."""

import functools
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import simplejpeg

from fewsight.inference.backends import create_backend, cuda
from fewsight.inference.metadata import OUTPUT_NAME, ModelMetadata
from fewsight.inference.runtime import read_model_metadata
from harness.benchmark_run import Contestant
from harness.load import FPS
from harness.processes import WorkerPool

BATCH_SIZE = "batch size"

_BATCH_SIZE_CANDIDATES = {"cpu": (1, 2, 4, 8), "cuda": (16, 64, 128)}
_GPU_THREAD_COUNT = 2  # One batch is copied while the other runs.
_CALIBRATION_S = 0.5
_DURATION_FRACTION = 0.5  # A loop without queues reaches a steady rate sooner than a server.
_WARM_UP_S = 0.1
_JPEG_REDUCTIONS = (8, 4, 2)  # The scales for which libjpeg-turbo has SIMD code.


class UpperBounds:
    """Creates the ceilings' contestants. They use one process for each core, and one more for a GPU.

    Args:
        jpegs_by_size: Lists of frames, by the name of their size.
        cpu_ids: Limits the processes to these cores.
    """

    def __init__(self, run, jpegs_by_size, device, cpu_ids=None):
        self._device = device
        metadata = ModelMetadata.from_metadata(read_model_metadata(run.model_path))
        create_task = functools.partial(_create_task, run.model_path, metadata, jpegs_by_size, cpu_ids)
        process_count = len(cpu_ids) if cpu_ids else run.core_count
        self._cpu_pool = run.stack.enter_context(WorkerPool([functools.partial(create_task, "cpu")] * process_count))
        self._model_pool = self._cpu_pool
        if device != "cpu":
            self._model_pool = run.stack.enter_context(WorkerPool([functools.partial(create_task, device)]))

    def create_decode_contestant(self, size_name):
        return Contestant(lambda duration_s: {FPS: sum(self._cpu_pool.run(duration_s, size_name=size_name))})

    def create_model_contestant(self):
        def measure(duration_s):
            return {FPS: self._measure_model_fps(duration_s, self._batch_size), BATCH_SIZE: self._batch_size}

        return Contestant(measure, prepare=lambda: self._batch_size)

    def create_combined_contestant(self, size_name):
        """On a CPU, each process alternates between the two steps. On a GPU they overlap, and the slower one counts."""

        def measure(duration_s):
            if self._device == "cpu":
                fps = sum(self._cpu_pool.run(duration_s, size_name=size_name, batch_size=self._batch_size))
            else:
                self._model_pool.submit(duration_s, batch_size=self._batch_size)
                decode_fps = sum(self._cpu_pool.run(duration_s, size_name=size_name))
                fps = min(decode_fps, sum(self._model_pool.collect()))
            return {FPS: fps, BATCH_SIZE: self._batch_size}

        return Contestant(measure, prepare=lambda: self._batch_size)

    @functools.cached_property
    def _batch_size(self):
        return max(_BATCH_SIZE_CANDIDATES[self._device], key=functools.partial(self._measure_model_fps, _CALIBRATION_S))

    def _measure_model_fps(self, duration_s, batch_size):
        return sum(self._model_pool.run(duration_s, batch_size=batch_size))


def _create_task(model_path, metadata, jpegs_by_size, cpu_ids, device):
    if cpu_ids:
        os.sched_setaffinity(0, cpu_ids)
    batch_sizes = _BATCH_SIZE_CANDIDATES[device]
    thread_count = 1 if device == "cpu" else _GPU_THREAD_COUNT
    # The engine's backend has fp16, pinned memory and CUDA graphs. A default session would be no upper bound.
    with mock.patch.object(cuda, "SLOT_BATCH_SIZES", batch_sizes * thread_count):
        backend = create_backend(model_path, [OUTPUT_NAME], device=device)
    images = np.random.default_rng(0).integers(0, 256, (max(batch_sizes), metadata.height, metadata.width, 3), np.uint8)

    def measure_fps(duration_s, size_name=None, batch_size=None):
        """Decode frames of `size_name`, run the model on batches of `batch_size`, or both."""
        frames_per_step = batch_size or 1
        decode_next = _create_decoder(jpegs_by_size[size_name], metadata) if size_name else None

        def run_step():
            if decode_next:
                for _ in range(frames_per_step):
                    decode_next()
            if batch_size:
                backend.run(images[:batch_size])

        with ThreadPoolExecutor(thread_count) as executor:
            futures = [executor.submit(_measure_step_rate, run_step, duration_s) for _ in range(thread_count)]
            return frames_per_step * sum(future.result() for future in futures)

    return measure_fps


def _create_decoder(jpegs, metadata):
    """Return a function that decodes the next frame at the smallest scale that covers the model's input."""
    height, width, _, _ = simplejpeg.decode_jpeg_header(jpegs[0])
    max_reduction = min(width // metadata.width, height // metadata.height)
    reduction = next((factor for factor in _JPEG_REDUCTIONS if factor <= max_reduction), 1)
    frames = itertools.cycle(jpegs)
    return lambda: simplejpeg.decode_jpeg(next(frames), min_width=width // reduction, min_height=height // reduction)


def _measure_step_rate(run_step, duration_s):
    for phase_s in (_WARM_UP_S, _DURATION_FRACTION * duration_s):
        step_count, start_time = 0, time.perf_counter()
        while (elapsed_s := time.perf_counter() - start_time) < phase_s:
            run_step()
            step_count += 1
    return step_count / elapsed_s
