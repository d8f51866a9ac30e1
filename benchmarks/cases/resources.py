"""Memory, idle CPU and startup time."""

import subprocess
import sys
import time

from fewsight.bench.load_generator import LoadSpec
from frames import FRAME_SIZES, create_grocery_gallery, encode_distinct_frames
from harness.benchmark_run import Contestant
from harness.load import FPS, ServerLoad, collect_results
from harness.servers import Daemon

CAMERA_COUNT, CAMERA_FPS = 16, 25
STARTUP_CLASS_COUNT, STARTUP_SHOTS = 50, 20
IMPORT_STATEMENT = "import numba, cv2, onnxruntime"


def measure_memory(run):
    jpegs, rows = encode_distinct_frames(FRAME_SIZES["1080p"]), {}
    for name, checkout in run.checkouts.items():
        arguments = checkout, create_grocery_gallery(), run.model_path, run.device
        with run.record_failure(name):
            with Daemon(*arguments) as daemon:  # Fills the caches, because compiling kernels would set the peak.
                collect_results(daemon, jpegs[:2], max_in_flight=1)
            with Daemon(*arguments) as daemon:
                load = ServerLoad(run, [daemon], LoadSpec(jpegs, CAMERA_COUNT), total_fps=CAMERA_COUNT * CAMERA_FPS)
                load.prepare()
                fps = load.measure(run.seconds)[FPS]
                idle_cpu_fraction = daemon.measure_cpu_fraction(run.seconds)
                resident_mb, peak_mb = daemon.read_memory_mb()
            rows[name] = {
                FPS: fps,
                "peak MB": peak_mb,
                "idle MB": resident_mb,
                "idle % of a core": 100 * idle_cpu_fraction,
            }
    run.report(f"1080p JPEG, {CAMERA_COUNT} cameras at {CAMERA_FPS} fps, then idle, {run.device}", rows)


def measure_startup(run):
    gallery_directory = create_grocery_gallery(STARTUP_CLASS_COUNT, STARTUP_SHOTS)

    def time_imports(_=None):
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-c", IMPORT_STATEMENT], check=True, env=environment)
        return {"s": time.perf_counter() - start_time}

    def create_contestant(checkout):
        def time_startup(_=None):
            start_time = time.perf_counter()
            with Daemon(checkout, gallery_directory, run.model_path, run.device) as daemon:
                daemon.wait_until_ready(daemon.is_ready)
                return {"s": time.perf_counter() - start_time}

        return Contestant(time_startup, prepare=time_startup)

    environment = next(iter(run.checkouts.values())).create_environment()
    contestants = {name: create_contestant(checkout) for name, checkout in run.checkouts.items()}
    measurements = run.run_interleaved({**contestants, IMPORT_STATEMENT: Contestant(time_imports, time_imports)})
    rows = {
        name: {
            "s": measurements.compute_median(name, "s"),
            "x import": measurements.compute_ratio(name, IMPORT_STATEMENT, "s"),
        }
        for name in measurements
    }
    image_count = len(list(gallery_directory.glob("*/*")))
    run.report(f"Start to ready, {image_count} gallery images, warm caches, {run.device}", rows)
