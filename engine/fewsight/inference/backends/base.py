"""The interface between the pipeline and the device that runs a model."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fewsight.core.typing import UInt8Array

ImageBatch = Sequence[UInt8Array] | UInt8Array
"""RGB images: separate (height, width, 3) arrays, or one (n, height, width, 3) array."""

ModelOutputs = dict[str, np.ndarray]


class Backend(Protocol):
    """A model loaded on one device.

    Attributes:
        name: The execution provider and its configuration, reported as `provider` in the API and metrics.
        max_batch_size: The most images in one `run` call.
        concurrency: How many `run` calls are worth having in flight.
        batch_timeout_s: How long a partial batch may wait for frames that are still being decoded.
        is_accelerated: Whether `run` leaves the calling thread's CPU core free.
    """

    name: str
    max_batch_size: int
    concurrency: int
    batch_timeout_s: float
    is_accelerated: bool

    def run(self, images: ImageBatch, *, is_idle: bool = False) -> ModelOutputs:
        """Run the model on one batch. Thread-safe.

        Args:
            images: Between 1 and `max_batch_size` images of the model's input size.
            is_idle: The caller's statement that nothing else is running, so a CPU backend may use several cores.

        Returns:
            The requested outputs by name. The caller owns the arrays.
        """
        ...
