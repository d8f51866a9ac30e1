"""The options and results of one run of speed.py, and the interleaving of its contestants."""

import contextlib
import json
import math
import platform
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fewsight.cli.output import print_table
from fewsight.inference.model_store import resolve_model_file
from fewsight.utils.system import count_usable_cores
from harness.processes import kill_child_processes
from harness.servers import Checkout
from repository_path import REPOSITORY_ROOT

CURRENT, RELEASE = "fewsight", "release"
LATENCIES = "latencies_ms"  # The one metric that is an array. Its samples are pooled over the rounds.


@dataclass(frozen=True)
class Contestant:
    """`measure(duration_s)` returns the metrics of one round, by name. `prepare` runs once, before the first round."""

    measure: Callable[[float], dict]
    prepare: Callable[[], object] = lambda: None


class Measurements:
    """The metrics of each contestant in each round. A metric that was not measured is NaN."""

    def __init__(self, rounds_by_name):
        self._rounds_by_name = rounds_by_name

    def __iter__(self):
        return iter(self._rounds_by_name)

    def get_values(self, name, metric):
        return np.array([metrics.get(metric, math.nan) for metrics in self._rounds_by_name.get(name, [{}])])

    def compute_median(self, name, metric):
        return float(np.median(self.get_values(name, metric)))

    def compute_ratio(self, name, reference_name, metric, reference_metric=None):
        """Return the median of the ratios within each round, in which drift of the host's speed cancels."""
        reference_values = self.get_values(reference_name, reference_metric or metric)
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(np.median(self.get_values(name, metric) / reference_values))

    def summarize_latencies(self, name):
        latencies_ms = np.concatenate([metrics.get(LATENCIES, []) for metrics in self._rounds_by_name.get(name, [{}])])
        p50_ms, p99_ms = np.percentile(latencies_ms, [50, 99]) if len(latencies_ms) else (math.nan, math.nan)
        return {"p50 ms": float(p50_ms), "p99 ms": float(p99_ms), "samples": len(latencies_ms)}


class BenchmarkRun:
    """Passed to every case.

    Attributes:
        checkouts: This checkout and the optional release, by contestant name.
        model_path: The ONNX file of the default preset, which every contestant loads.
        round_s: The measured time for one contestant in one round.
        stack: Closed at the end of the current case.
    """

    def __init__(self, device, release_path, seconds, round_count, json_path):
        self.device, self.seconds, self.round_count = device, seconds, round_count
        self.round_s = seconds / round_count
        self.core_count = count_usable_cores()
        self.model_path = resolve_model_file("default").path
        self.checkouts = {CURRENT: Checkout(REPOSITORY_ROOT)}
        if release_path:
            self.checkouts[RELEASE] = Checkout(release_path.resolve(), has_separate_cache=True)
        self.stack = contextlib.ExitStack()
        self.failures = {}
        self._json_path = json_path
        self._case_name = None
        self._tables = []

    def run_case(self, case_name, measure_case):
        self._case_name, start_time = case_name, time.monotonic()
        print(f"== {case_name}")
        with self.record_failure("setup"), self.stack:
            measure_case(self)
            kill_child_processes()
        print(f"== {case_name} took {time.monotonic() - start_time:.0f} s\n")

    @contextlib.contextmanager
    def record_failure(self, name):
        """Report an exception and continue, so that one contestant's failure does not discard the others' results."""
        try:
            yield
        except Exception as error:
            self.failures[f"{self._case_name}: {name}"] = message = f"{type(error).__name__}: {error}"
            print(f"  {name}: FAILED: {message}")
            self._write_json()

    def run_interleaved(self, contestants, round_s=None):
        """Measure each contestant once in each round, in alternating order. One that fails is left out.

        A contestant is any object with the `prepare` and `measure` methods of `Contestant`.
        """
        active_names = []
        for name, contestant in contestants.items():
            with self.record_failure(name):
                contestant.prepare()
                active_names.append(name)
        rounds_by_name = defaultdict(list)
        for round_index in range(self.round_count):
            for name in active_names[:: -1 if round_index % 2 else 1]:
                with self.record_failure(name):
                    metrics = contestants[name].measure(round_s or self.round_s)
                    rounds_by_name[name].append(metrics)
                    print(f"  {round_index + 1}/{self.round_count} {name}: {_summarize_round(metrics)}")
            active_names = [name for name in active_names if len(rounds_by_name[name]) > round_index]
        return Measurements({name: rounds_by_name[name] for name in active_names})

    def report(self, title, rows):
        """Print and store a table. `rows` maps a contestant's name to its values by column. NaN is an empty cell."""
        rows = {name: {key: value for key, value in row.items() if math.isfinite(value)} for name, row in rows.items()}
        columns = list(dict.fromkeys(key for row in sorted(rows.values(), key=len, reverse=True) for key in row))
        cells = [
            [name, *(_format_number(row[key]) if key in row else "" for key in columns)] for name, row in rows.items()
        ]
        print(title)
        print_table(None, ["", *columns], cells)
        self._tables.append({"case": self._case_name, "title": title, "rows": rows})
        self._write_json()

    def _write_json(self):
        if self._json_path:
            results = {
                "platform": platform.platform(),
                "python": platform.python_version(),
                "cores": self.core_count,
                "device": self.device,
                "seconds": self.seconds,
                "rounds": self.round_count,
                "tables": self._tables,
                "failures": self.failures,
            }
            self._json_path.write_text(json.dumps(results, indent=1) + "\n")


def _summarize_round(metrics):
    metric, value = next(iter(metrics.items()))
    summary = f"{_format_number(value)} {metric}"
    if len(metrics.get(LATENCIES, [])):
        summary += f", p50 {_format_number(np.median(metrics[LATENCIES]))} ms"
    return summary


def _format_number(value):
    """Format with three significant digits, and without an exponent."""
    decimal_count = 0 if isinstance(value, int) or abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:.{decimal_count}f}"
