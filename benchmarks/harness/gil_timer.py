"""Measure how long a process holds its GIL, with the preloaded library that gil_timer.c builds."""

import contextlib
import subprocess
from pathlib import Path

import numpy as np

# `struct Counters` in gil_timer.c.
_COUNTERS_DTYPE = np.dtype([(name, np.uint64) for name in ("is_enabled", "wall_ns", "cpu_ns", "acquisition_count")])


class GilTimer:
    """Times the one process that is started with `environment`. Needs a C compiler, `cc`."""

    def __init__(self, build_directory):
        source_path = Path(__file__).with_suffix(".c")
        library_path, counters_path = build_directory / "gil_timer.so", build_directory / "counters"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-O2", source_path, "-o", library_path, "-ldl", "-pthread"], check=True
        )
        self._counters = np.memmap(counters_path, _COUNTERS_DTYPE, "w+", shape=1)
        self.environment = {"LD_PRELOAD": str(library_path), "GIL_TIMER_PATH": str(counters_path)}

    @contextlib.contextmanager
    def record(self):
        """Reset the totals and enable the timer. It is otherwise off, because it makes system calls."""
        self._counters[0] = (1, 0, 0, 0)
        try:
            yield
        finally:
            self._counters["is_enabled"] = 0

    def read_totals(self):
        """Return the wall-clock seconds under the GIL, the holders' CPU seconds, and the number of acquisitions."""
        _, wall_ns, cpu_ns, acquisition_count = self._counters[0].item()
        if not acquisition_count:
            raise RuntimeError("the GIL timer recorded no acquisition; gil_timer.c does not support this interpreter")
        return wall_ns / 1e9, cpu_ns / 1e9, acquisition_count
