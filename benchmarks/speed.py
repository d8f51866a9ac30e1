"""Compare fewsight with baselines, with the hardware's ceilings, and with another checkout. See docs/speed.md."""

import argparse
import os
import signal
import sys
from pathlib import Path

import cv2

from cases import accuracy, latency, offline, overhead, resources, simulation, throughput, workloads
from harness.benchmark_run import BenchmarkRun

# Cases run in this order. The last two start threads and CUDA in this process, after which it must not fork.
CASES = {
    "throughput": throughput.measure_throughput,
    "latency": latency.measure_latency,
    "cores": throughput.measure_core_scaling,
    "overhead": overhead.measure_overhead,
    "fairness": latency.measure_fairness,
    "overload": latency.measure_overload,
    "simulated_gpu": simulation.measure_simulated_gpu,
    "memory": resources.measure_memory,
    "startup": resources.measure_startup,
    "accuracy": accuracy.measure_accuracy,
    "gate": workloads.measure_gate,
    "formats": workloads.measure_formats,
    "cameras": workloads.measure_camera_counts,
    "boxes": workloads.measure_boxes,
    "presets": workloads.measure_presets,
    "scan": offline.measure_scan,
    "python_api": offline.measure_python_api,
    "oslo": offline.measure_oslo,
}
TABLE_WIDTH = 160


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for every contestant (default: cpu)")
    parser.add_argument("--release", type=Path, metavar="PATH", help="another checkout, with its extensions built")
    parser.add_argument("--seconds", type=float, default=9, help="measured time for each row (default: 9)")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved rounds that share that time (default: 3)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    arguments = parser.parse_intermixed_args()
    if unknown_cases := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"unknown case {', '.join(unknown_cases)}; use any of {', '.join(CASES)}")
    if arguments.seconds <= 0 or arguments.rounds < 1:
        parser.error(f"--seconds and --rounds must be positive, got {arguments.seconds:g} and {arguments.rounds}")
    if arguments.release and not (arguments.release / "engine/fewsight").is_dir():
        parser.error(f"--release must be the root of a checkout, but {arguments.release} has no engine/fewsight")
    return arguments


def main():
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # Unwinding stops the child processes.
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.setdefault("COLUMNS", str(TABLE_WIDTH))
    cv2.setNumThreads(1)  # A thread pool would not survive a fork.
    run = BenchmarkRun(arguments.device, arguments.release, arguments.seconds, arguments.rounds, arguments.json)
    for case_name, measure_case in CASES.items():
        if case_name in (arguments.cases or CASES):
            run.run_case(case_name, measure_case)
    if run.failures:
        sys.exit(f"failed: {'; '.join(run.failures)}")


if __name__ == "__main__":
    main()
