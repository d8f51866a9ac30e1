"""A constant load on a daemon, while something else is measured."""

import contextlib
import multiprocessing
import time

from fewsight.bench.load_generator import measure_load

_MAX_DURATION_S = 3600
_RAMP_UP_S = 4


@contextlib.contextmanager
def run_background_load(daemon, spec, total_fps):
    """Send frames from a separate process, which does not compete with the caller for the GIL."""
    arguments = daemon.live_endpoint, daemon.results_address, spec, _MAX_DURATION_S
    process = multiprocessing.get_context("spawn").Process(
        target=measure_load, args=arguments, kwargs={"total_fps": total_fps}, daemon=True
    )
    process.start()
    try:
        time.sleep(_RAMP_UP_S)
        yield
    finally:
        process.kill()
        process.join()
