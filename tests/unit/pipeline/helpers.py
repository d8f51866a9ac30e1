import numpy as np

TIMEOUT_S = 20
NEVER_S = 3600  # A batch timeout that no test outlasts.


class FakeBackend:
    """An accelerator that runs `model_backend` on one image at a time, so its outputs do not depend on the batch.

    Attributes:
        batch_sizes: The size of each batch that has started.
        before_batch: Called at the start of each batch. Tests replace it to block or to raise.
    """

    name = "fake"
    is_accelerated = True

    def __init__(self, model_backend=None, *, max_batch_size, concurrency=1, batch_timeout_s=NEVER_S):
        self.max_batch_size, self.concurrency, self.batch_timeout_s = max_batch_size, concurrency, batch_timeout_s
        self.model_backend, self.batch_sizes = model_backend, []
        self.before_batch = lambda: None

    def run(self, images, *, is_idle=False):
        assert 1 <= len(images) <= self.max_batch_size
        self.batch_sizes.append(len(images))
        self.before_batch()
        outputs = [self.model_backend.run([image]) for image in images]
        return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}
