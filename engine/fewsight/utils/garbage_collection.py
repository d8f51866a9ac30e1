"""Keep the garbage collector away from start-up's long-lived objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Net allocations between collections. One batch of frames exceeds Python's default, but makes no cycles.
_COLLECTION_THRESHOLD = 20_000


@contextmanager
def freeze_allocations() -> Iterator[None]:
    """Do not collect inside the context, and exclude its objects from later collections.

    Collecting would take a tenth of the start-up time, and a full collection over all imported modules stalls frames.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_COLLECTION_THRESHOLD)
        gc.enable()
