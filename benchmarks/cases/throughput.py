"""Peak throughput against the baselines and the hardware's ceilings, and its scaling with cores."""

import math
import os

import numpy as np

from baselines.upper_bounds import BATCH_SIZE, UpperBounds
from fewsight.bench.load_generator import LoadSpec
from frames import FRAME_SIZES, encode_distinct_frames
from harness.benchmark_run import RELEASE
from harness.contestants import (
    LITSERVE,
    PLAIN_SCRIPT,
    SCRIPT_COPIES,
    compute_max_in_flight,
    start_daemons,
    start_litserve,
    start_script,
)
from harness.load import FPS, GENERATOR_CPU, SERVER_CORES, ServerLoad

DECODE_CEILING, MODEL_CEILING, COMBINED_CEILING = "decode alone", "model alone", "decode + model"
CAMERA_COUNTS = {"cpu": 4, "cuda": 32}
MAX_IN_FLIGHT_PER_SCRIPT = 4  # A script processes one frame at a time, so more would only add latency.


def measure_throughput(run):
    jpegs_by_size = {size_name: encode_distinct_frames(size) for size_name, size in FRAME_SIZES.items()}
    camera_count, max_in_flight = CAMERA_COUNTS[run.device], compute_max_in_flight(run.device, run.core_count)
    script_copies = [start_script(run, is_single_threaded=True) for _ in range(run.core_count)]
    servers = {  # Each value is the processes, and the number of frames in flight.
        **{name: ([daemon], max_in_flight) for name, daemon in start_daemons(run).items()},
        PLAIN_SCRIPT: ([start_script(run)], MAX_IN_FLIGHT_PER_SCRIPT),
        SCRIPT_COPIES: (script_copies, MAX_IN_FLIGHT_PER_SCRIPT * run.core_count),
        **{
            name: ([server], compute_max_in_flight("cpu", run.core_count))
            for name, server in start_litserve(run).items()
        },
    }
    upper_bounds = UpperBounds(run, jpegs_by_size, run.device)

    contestants = {}
    for size_name, jpegs in jpegs_by_size.items():
        for name, (processes, in_flight) in servers.items():
            spec = LoadSpec(jpegs, max(camera_count, len(processes)))
            contestants[f"{size_name} {name}"] = ServerLoad(run, processes, spec, max_in_flight=in_flight)
        contestants[f"{size_name} {DECODE_CEILING}"] = upper_bounds.create_decode_contestant(size_name)
        contestants[f"{size_name} {COMBINED_CEILING}"] = upper_bounds.create_combined_contestant(size_name)
        contestants.setdefault(MODEL_CEILING, upper_bounds.create_model_contestant())  # The same for every size.
    measurements = run.run_interleaved(contestants)

    for size_name in jpegs_by_size:
        keys = {name: f"{size_name} {name}" for name in (*servers, COMBINED_CEILING, DECODE_CEILING)}
        keys[MODEL_CEILING] = MODEL_CEILING
        rows = {}
        for name, key in keys.items():
            ratios = {other: measurements.compute_ratio(key, other_key, FPS) for other, other_key in keys.items()}
            rows[name] = {
                FPS: measurements.compute_median(key, FPS),
                **{
                    f"x {other}": ratios.get(other, math.nan)
                    for other in (PLAIN_SCRIPT, SCRIPT_COPIES, LITSERVE, RELEASE)
                },
                f"% of {COMBINED_CEILING}": 100 * ratios[COMBINED_CEILING],
            }
            if run.device != "cpu":
                rows[name]["% of lower ceiling"] = 100 * float(
                    np.maximum(ratios[DECODE_CEILING], ratios[MODEL_CEILING])
                )
            for metric in (SERVER_CORES, GENERATOR_CPU, BATCH_SIZE):
                rows[name][metric] = measurements.compute_median(key, metric)
        run.report(
            f"{size_name} JPEG, distinct frames, {camera_count} cameras, {run.device}, {run.core_count} cores", rows
        )


def measure_core_scaling(run):
    """Compare one core with all cores. The ceiling's own scaling shows the effect of SMT and of shared caches."""
    jpegs = encode_distinct_frames(FRAME_SIZES["480p"])
    spec = LoadSpec(jpegs, max(CAMERA_COUNTS["cpu"], run.core_count))
    contestants = {}
    for label, cpu_ids in (("1 core", {max(os.sched_getaffinity(0))}), ("all cores", None)):
        max_in_flight = compute_max_in_flight("cpu", len(cpu_ids) if cpu_ids else run.core_count)
        for name, daemon in start_daemons(run, device="cpu", cpu_ids=cpu_ids).items():
            contestants[f"{name}, {label}"] = ServerLoad(run, [daemon], spec, max_in_flight=max_in_flight)
        upper_bounds = UpperBounds(run, {"480p": jpegs}, "cpu", cpu_ids)
        contestants[f"{COMBINED_CEILING}, {label}"] = upper_bounds.create_combined_contestant("480p")
    measurements = run.run_interleaved(contestants)
    rows = {
        key: {
            FPS: measurements.compute_median(key, FPS),
            "x 1 core": measurements.compute_ratio(key, key.replace("all cores", "1 core"), FPS),
            **{metric: measurements.compute_median(key, metric) for metric in (SERVER_CORES, GENERATOR_CPU)},
        }
        for key in measurements
    }
    run.report(f"480p JPEG, distinct frames, {spec.camera_count} cameras, cpu, {run.core_count} cores", rows)
