"""A simulation of a GPU host: how batches and throughput grow with load, when the model costs no CPU time."""

import re
import sys
from urllib.request import ProxyHandler, build_opener

from baselines.upper_bounds import UpperBounds
from fewsight.bench.load_generator import LoadSpec
from fewsight.inference.backends.cuda import SLOT_BATCH_SIZES
from frames import FRAME_SIZES, create_grocery_gallery, encode_distinct_frames
from harness import simulated_gpu
from harness.benchmark_run import Contestant
from harness.load import FPS, SERVER_CORES, ServerLoad
from harness.servers import Checkout, Daemon
from repository_path import REPOSITORY_ROOT

CAMERA_FPS, OPEN_LOOP_CAMERA_COUNTS = 25, (1, 8, 32)
PEAK_CAMERA_COUNT, PEAK_IN_FLIGHT = 32, 128
MEAN_BATCH = "mean batch"


def measure_simulated_gpu(run):
    checkout = Checkout(REPOSITORY_ROOT, has_separate_cache=True)  # Its embeddings must not enter the real cache.
    command = sys.executable, simulated_gpu.__file__
    daemon = run.stack.enter_context(Daemon(checkout, create_grocery_gallery(), run.model_path, "cpu", command=command))
    jpegs_by_size = {size_name: encode_distinct_frames(size) for size_name, size in FRAME_SIZES.items()}
    upper_bounds = UpperBounds(run, jpegs_by_size, "cpu")
    loads, ceilings = {}, {}
    for count in OPEN_LOOP_CAMERA_COUNTS:
        spec = LoadSpec(jpegs_by_size["480p"], count)
        loads[f"480p, {count} x {CAMERA_FPS} fps"] = ServerLoad(run, [daemon], spec, total_fps=count * CAMERA_FPS)
    for size_name, jpegs in jpegs_by_size.items():
        spec = LoadSpec(jpegs, PEAK_CAMERA_COUNT)
        loads[f"{size_name}, peak"] = ServerLoad(run, [daemon], spec, max_in_flight=PEAK_IN_FLIGHT)
        ceilings[f"{size_name}, decode alone"] = upper_bounds.create_decode_contestant(size_name)
    measurements = run.run_interleaved({name: _count_batches(daemon, load) for name, load in loads.items()} | ceilings)

    rows = {}
    for name in measurements:
        rows[name] = {metric: measurements.compute_median(name, metric) for metric in (FPS, MEAN_BATCH, SERVER_CORES)}
        if name.endswith("peak"):
            rows[name]["% of decode alone"] = 100 * measurements.compute_ratio(name, name[:-4] + "decode alone", FPS)
        elif name in loads:
            rows[name] |= measurements.summarize_latencies(name)
    rows["simulated model alone"] = {FPS: max(SLOT_BATCH_SIZES) / simulated_gpu.compute_batch_s(max(SLOT_BATCH_SIZES))}
    run.report(f"SIMULATION: a backend that sleeps like a GPU, {run.core_count} cores", rows)


def _count_batches(daemon, load):
    def read_counts():
        with build_opener(ProxyHandler({})).open(f"{daemon.url}/metrics") as response:
            text = response.read().decode()
        patterns = r"^fewsight_latency_seconds_count (.+)", r'^fewsight_stage_seconds_count\{stage="embed"\} (.+)'
        return [float(re.search(pattern, text, re.MULTILINE)[1]) for pattern in patterns]

    def measure(duration_s):
        start_frames, start_batches = read_counts()
        metrics = load.measure(duration_s)
        end_frames, end_batches = read_counts()
        return metrics | {MEAN_BATCH: (end_frames - start_frames) / (end_batches - start_batches)}

    return Contestant(measure, load.prepare)
