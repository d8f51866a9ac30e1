"""Throughput and memory with ten times the classes, cameras or boxes, and under overload. See docs/limits.md.

python benchmarks/scaling.py
"""

import tempfile
import time
from pathlib import Path

import repository_path
from fewsight.bench.load_generator import DEFAULT_MAX_IN_FLIGHT, LoadSpec, measure_load
from fewsight.cli.output import print_table
from frames import FRAME_SIZES, create_box_grid, encode_distinct_frames, encode_raw_frames
from harness.servers import Checkout, Daemon
from tests.helpers.datasets import DATA_DIRECTORY

BASE_CLASS_COUNT, BASE_CAMERA_COUNT, BASE_BOX_COUNT = 40, 16, 10
SCALE_FACTOR = 10
SHOTS = 5
BOX_CAMERA_COUNT = 4
OVERLOAD_FPS = 400
DURATION_S = 10


def link_gallery(gallery_directory, class_count):
    """The data sets have too few classes, so one source class can supply several, with disjoint images."""
    paths_by_source = [
        sorted(class_directory.iterdir())
        for dataset_name in ("grocery", "caltech")
        for class_directory in sorted((DATA_DIRECTORY / dataset_name).iterdir())
    ]
    for class_index in range(class_count):
        repetition, source_index = divmod(class_index, len(paths_by_source))
        class_directory = gallery_directory / str(class_index)
        class_directory.mkdir()
        for path in paths_by_source[source_index][SHOTS * repetition : SHOTS * (repetition + 1)]:
            (class_directory / path.name).symlink_to(path)
    return gallery_directory


def measure_row(name, spec, *, class_count=BASE_CLASS_COUNT, total_fps=None, max_in_flight=DEFAULT_MAX_IN_FLIGHT):
    with tempfile.TemporaryDirectory() as temporary_directory:
        gallery_directory = link_gallery(Path(temporary_directory), class_count)
        arguments = Checkout(repository_path.REPOSITORY_ROOT), gallery_directory, "default", "auto"
        with Daemon(*arguments) as daemon:  # Fills the embedding cache, also for the crops that boxes need.
            daemon.wait_until_ready(daemon.is_ready)
            measure_load(daemon.lossless_endpoint, daemon.results_address, spec, 0.1, max_in_flight=1)
        start_time = time.perf_counter()
        with Daemon(*arguments) as daemon:
            daemon.wait_until_ready(daemon.is_ready)
            startup_s = time.perf_counter() - start_time
            endpoint = daemon.live_endpoint if total_fps else daemon.lossless_endpoint
            result = measure_load(
                endpoint, daemon.results_address, spec, DURATION_S, total_fps=total_fps, max_in_flight=max_in_flight
            )
            resident_mb, peak_mb = daemon.read_memory_mb()
    objects_per_s = result.throughput_fps * max(1, len(spec.header.get("boxes", ())))
    return name, f"{startup_s:.1f}", f"{objects_per_s:.0f}", f"{resident_mb:.0f}", f"{peak_mb:.0f}"


def main():
    small_jpegs, large_jpegs = (encode_distinct_frames(FRAME_SIZES[name]) for name in ("480p", "1080p"))
    base_spec = LoadSpec(small_jpegs, BASE_CAMERA_COUNT)
    max_class_count, max_camera_count = SCALE_FACTOR * BASE_CLASS_COUNT, SCALE_FACTOR * BASE_CAMERA_COUNT
    rows = [
        measure_row(f"{BASE_CLASS_COUNT} classes, {BASE_CAMERA_COUNT} cameras", base_spec),
        measure_row(f"{max_class_count} classes", base_spec, class_count=max_class_count),
        measure_row(f"{max_camera_count} cameras", LoadSpec(small_jpegs, max_camera_count)),
    ]
    boxes = create_box_grid(FRAME_SIZES["1080p"], 10)
    for box_count in (BASE_BOX_COUNT, SCALE_FACTOR * BASE_BOX_COUNT):
        spec = LoadSpec(large_jpegs, BOX_CAMERA_COUNT, {"boxes": boxes[:box_count]})
        rows.append(measure_row(f"{box_count} boxes", spec, max_in_flight=BOX_CAMERA_COUNT))
    payloads, header = encode_raw_frames(FRAME_SIZES["1080p"], "bgr")
    name = f"raw 1080p, {max_camera_count} cameras, {OVERLOAD_FPS} fps in total"
    rows.append(measure_row(name, LoadSpec(payloads, max_camera_count, header), total_fps=OVERLOAD_FPS))
    print_table("Scaling", ("", "startup s", "objects/s", "MB", "peak MB"), rows)


if __name__ == "__main__":
    main()
