"""The fewsight command, with the CUDA backend's slots replaced by ones that sleep like a GPU and compute no model."""

import threading
import time

import numpy as np

from fewsight.cli import main
from fewsight.inference import embedder
from fewsight.inference.backends.cpu import CpuBackend
from fewsight.inference.backends.cuda import SLOT_BATCH_SIZES, CudaBackend
from fewsight.inference.metadata import OUTPUT_NAME

# Assumed, not measured: a mid-range GPU that runs one batch at a time.
BATCH_OVERHEAD_S, IMAGE_S = 0.001, 0.0001
EMBEDDING_DIM = 1280

_device_lock = threading.Lock()


def compute_batch_s(batch_size):
    return BATCH_OVERHEAD_S + batch_size * IMAGE_S


class SleepingSlot:
    def __init__(self, batch_size, input_size):
        self.images = np.zeros((batch_size, *input_size[::-1], 3), np.uint8)
        self._sample_indices = np.random.default_rng(0).integers(self.images[0].size, size=EMBEDDING_DIM)

    def execute(self):
        with _device_lock:
            time.sleep(compute_batch_s(len(self.images)))
        samples = self.images.reshape(len(self.images), -1)[:, self._sample_indices]
        return {OUTPUT_NAME: samples - np.float32(127.5)}


def create_simulated_backend(path, output_names, **_):
    input_size = CpuBackend(path, output_names).signature.input_size
    return CudaBackend("simulated GPU", [SleepingSlot(batch_size, input_size) for batch_size in SLOT_BATCH_SIZES])


if __name__ == "__main__":
    embedder.create_backend = create_simulated_backend
    main()
