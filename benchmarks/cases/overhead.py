"""The engine's own cost for each frame, with a model and frames that cost almost nothing."""

import functools
import tempfile
from pathlib import Path

import onnx

from fewsight.bench.load_generator import LoadSpec
from fewsight.inference.metadata import INPUT_NAME, OUTPUT_NAME, ModelMetadata
from frames import create_grocery_gallery, encode_distinct_frames
from harness.benchmark_run import Contestant
from harness.gil_timer import GilTimer
from harness.load import FPS, GENERATOR_CPU, RESULT_COUNT, SERVER_CORES, SERVER_CPU_US, ServerLoad
from harness.servers import Daemon, start_echo_loop

ECHO_LOOP = "echo loop"
GIL_CPU_US, GIL_WALL_US, GIL_ACQUISITIONS = "GIL CPU us/frame", "GIL wall us/frame", "GIL acquisitions/frame"
IMAGE_SIZE, POOL_SIZE = 32, 4
CAMERA_COUNT, MAX_IN_FLIGHT = 32, 256
MAX_WARM_UP_S = 8
GIL_DURATION_FRACTION = 0.5  # The timer's totals include the warm-up and the drain.


def write_trivial_model(path):
    """Write a model whose embedding is the image, average-pooled to 8 x 8 x 3 = 192 values."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        trivial (uint8[n, {IMAGE_SIZE}, {IMAGE_SIZE}, 3] {INPUT_NAME})
            => (float[n, {3 * (IMAGE_SIZE // POOL_SIZE) ** 2}] {OUTPUT_NAME})
        {{
            pixels = Cast<to = {onnx.TensorProto.FLOAT}>({INPUT_NAME})
            planes = Transpose<perm = [0, 3, 1, 2]>(pixels)
            pooled = AveragePool<kernel_shape = {[POOL_SIZE] * 2}, strides = {[POOL_SIZE] * 2}>(planes)
            {OUTPUT_NAME} = Flatten(pooled)
        }}
    """)
    onnx.helper.set_model_props(model, ModelMetadata(IMAGE_SIZE, IMAGE_SIZE, "trivial").to_metadata())
    onnx.save(model, path)
    return path


def measure_overhead(run):
    def create_temporary_directory():
        return Path(run.stack.enter_context(tempfile.TemporaryDirectory()))

    def create_load(server):
        run.stack.enter_context(server)
        return ServerLoad(run, [server], spec, max_in_flight=MAX_IN_FLIGHT, max_warm_up_s=MAX_WARM_UP_S)

    model_path = write_trivial_model(create_temporary_directory() / "trivial.onnx")
    spec = LoadSpec(encode_distinct_frames((IMAGE_SIZE, IMAGE_SIZE)), CAMERA_COUNT)
    contestants, daemons = {ECHO_LOOP: create_load(start_echo_loop())}, {}
    for name, checkout in run.checkouts.items():
        timer = None
        with run.record_failure(f"{name}, GIL"):
            timer = GilTimer(create_temporary_directory())
        environment = timer.environment if timer else {}
        daemons[name] = Daemon(checkout, create_grocery_gallery(), model_path, "cpu", environment=environment)
        contestants[name] = load = create_load(daemons[name])
        if timer:
            contestants[f"{name}, GIL"] = Contestant(functools.partial(_measure_gil_time, timer, load))
    measurements = run.run_interleaved(contestants)

    rows, gil_rows = {}, {}
    for name in [name for name in measurements if name in (*daemons, ECHO_LOOP)]:
        rows[name] = {
            **{metric: measurements.compute_median(name, metric) for metric in (FPS, SERVER_CPU_US)},
            f"x {ECHO_LOOP}": measurements.compute_ratio(name, ECHO_LOOP, SERVER_CPU_US),
            **{metric: measurements.compute_median(name, metric) for metric in (SERVER_CORES, GENERATOR_CPU)},
        }
        if name in daemons:
            frame_counts, key = daemons[name].get_status()["frames"], f"{name}, GIL"
            rows[name]["gated %"] = 100 * frame_counts.get("gated", 0) / frame_counts["answered"]
            gil_rows[name] = {
                GIL_CPU_US: measurements.compute_median(key, GIL_CPU_US),
                f"CPU x {ECHO_LOOP}": measurements.compute_ratio(key, ECHO_LOOP, GIL_CPU_US, SERVER_CPU_US),
                GIL_WALL_US: measurements.compute_median(key, GIL_WALL_US),
                f"wall x {ECHO_LOOP}": measurements.compute_ratio(key, ECHO_LOOP, GIL_WALL_US, SERVER_CPU_US),
                GIL_ACQUISITIONS: measurements.compute_median(key, GIL_ACQUISITIONS),
            }
    run.report(f"Trivial model, {CAMERA_COUNT} cameras, distinct {IMAGE_SIZE}x{IMAGE_SIZE} JPEG frames, cpu", rows)
    run.report(f"Time under the GIL, against the {ECHO_LOOP}'s CPU time", gil_rows)


def _measure_gil_time(timer, load, duration_s):
    with timer.record():
        frame_count = load.measure(GIL_DURATION_FRACTION * duration_s)[RESULT_COUNT]
    wall_s, cpu_s, acquisition_count = timer.read_totals()
    return {
        GIL_CPU_US: 1e6 * cpu_s / frame_count,
        GIL_WALL_US: 1e6 * wall_s / frame_count,
        GIL_ACQUISITIONS: acquisition_count / frame_count,
    }
