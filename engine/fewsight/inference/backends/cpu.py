"""Run a model on the CPU."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewsight.imaging import _ops
from fewsight.inference import runtime
from fewsight.inference.backends.base import ImageBatch, ModelOutputs
from fewsight.inference.metadata import INPUT_NAME
from fewsight.utils.system import count_usable_cores

MAX_INTRA_OP_THREADS = 4  # More threads do not lower the latency of one image.
# A batch saves only the fixed costs of its steps, and a trigger may have to wait for one, so its duration is limited.
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 2, 32
_TARGET_BATCH_S = 0.025


class CpuBackend:
    """ONNX Runtime's CPU execution provider. See `create_backend` for the arguments."""

    name = runtime.CPU_PROVIDER
    batch_timeout_s = 0.0
    is_accelerated = False

    def __init__(self, path: Path, output_names: Sequence[str], *, threads: int = 1, low_latency: bool = False) -> None:
        self._session = self._idle_session = runtime.create_session(path, threads=threads)
        self.signature = runtime.read_signature(self._session, path, output_names)
        self.path = path
        self.output_names = list(output_names)
        self.max_batch_size = self.signature.fixed_batch_size or _MIN_BATCH_SIZE
        core_count = count_usable_cores()
        self.concurrency = max(1, core_count // threads)
        idle_threads = min(core_count, MAX_INTRA_OP_THREADS)
        if low_latency and idle_threads > threads:
            # The thread count is fixed per session, and intra-op threads cost throughput under load.
            self._idle_session = runtime.create_session(path, threads=idle_threads)

    def tune_batch_size(self, images: ImageBatch) -> None:
        """Set `max_batch_size` from the CPU time of one run on `images`. Call it after a first run."""
        if self.signature.fixed_batch_size is None:
            start_cpu_s = time.thread_time()
            self.run(images)
            image_s = max(time.thread_time() - start_cpu_s, 1e-9) / len(images)
            self.max_batch_size = min(max(round(_TARGET_BATCH_S / image_s), _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)

    def run(self, images: ImageBatch, *, is_idle: bool = False) -> ModelOutputs:
        image_count = len(images)
        if isinstance(images, np.ndarray):
            batch = images
        else:
            _ops.stack_images(images, batch := np.empty((image_count, *images[0].shape), np.uint8))
        is_padded = self.signature.fixed_batch_size not in (None, image_count)
        if is_padded:
            batch = np.resize(batch, (self.max_batch_size, *batch.shape[1:]))
        session = self._idle_session if is_idle else self._session
        outputs = session.run(self.output_names, {INPUT_NAME: batch})
        if is_padded:
            outputs = [output[:image_count] for output in outputs]
        return dict(zip(self.output_names, outputs, strict=True))
