"""Trigger latency under overload, and the accuracy of a multi-camera station. See docs/decisions.md.

python benchmarks/triggers.py [latency] [station]
"""

import contextlib
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import fewsight
import repository_path  # noqa: F401
from fewsight.bench.load_generator import LoadSpec
from fewsight.cli.output import print_table
from fewsight.server.subprocess import start_daemon
from frames import FRAME_SIZES, create_grocery_gallery, encode_distinct_frames
from harness.background_load import run_background_load
from tests.helpers.datasets import DATA_DIRECTORY

TRIGGER_COUNT, TRIGGERS_PER_S = 1000, 25
OVERLOAD_CAMERA_COUNT, OVERLOAD_FPS = 4, 600

TRIAL_COUNT, ITEM_COUNT = 10, 40
KNOWN_CLASS_COUNT, CLASS_COUNT = 5, 10
FRAMES_PER_ITEM, FRAME_INTERVAL_S = 5, 0.1  # Item i appears at i seconds.
STATION, STATION_CAMERAS, SINGLE_CAMERA = "station", ("top", "left", "right"), "single camera"


def measure_trigger_latencies_ms(daemon, jpegs):
    latencies_ms = []
    with (
        fewsight.Subscriber(daemon.results_address, cameras="barrier", events=False, timeout=2) as results,
        fewsight.Camera("barrier", daemon.live_endpoint) as camera,
    ):
        for trigger_id in range(TRIGGER_COUNT):
            send_time = time.perf_counter()
            camera.send(jpegs[trigger_id % len(jpegs)], trigger=trigger_id)
            if next(results, {}).get("trigger") == trigger_id:
                latencies_ms.append(1000 * (time.perf_counter() - send_time))
            time.sleep(max(0, send_time + 1 / TRIGGERS_PER_S - time.perf_counter()))
    return latencies_ms


def measure_latency():
    jpegs = encode_distinct_frames(FRAME_SIZES["1080p"])
    with start_daemon("--gallery", create_grocery_gallery()) as daemon:
        idle_latencies_ms = measure_trigger_latencies_ms(daemon, jpegs)
        with run_background_load(daemon, LoadSpec(jpegs, OVERLOAD_CAMERA_COUNT), OVERLOAD_FPS):
            start_counts, start_time = Counter(daemon.get_status()["frames"]), time.perf_counter()
            loaded_latencies_ms = measure_trigger_latencies_ms(daemon, jpegs)
            counts, elapsed_s = Counter(daemon.get_status()["frames"]) - start_counts, time.perf_counter() - start_time
    rows, idle_p99_ms = [], np.percentile(idle_latencies_ms, 99)
    for name, latencies_ms in (("idle", idle_latencies_ms), ("overloaded", loaded_latencies_ms)):
        p50_ms, p99_ms = np.percentile(latencies_ms, [50, 99])
        rows.append((name, len(latencies_ms), f"{p50_ms:.1f}", f"{p99_ms:.1f}", f"{p99_ms / idle_p99_ms:.2f}"))
    print_table(f"{TRIGGER_COUNT} triggered frames at 1080p", ("", "results", "p50 ms", "p99 ms", "p99 x idle"), rows)
    print(f"Overload: {counts['received'] / elapsed_s:.0f} fps received, {counts['stale'] / elapsed_s:.0f} fps dropped")


def sample_items(rng, shots, gallery_directory):
    """Write a gallery, and return (label, image paths) for each item: one view for each camera, none in the gallery.

    An unknown item's label is None. Consecutive items have different classes.
    """
    class_directories = rng.choice(sorted((DATA_DIRECTORY / "eth").iterdir()), CLASS_COUNT, replace=False)
    known_directories = class_directories[:KNOWN_CLASS_COUNT]
    paths_by_class = {directory: rng.permutation(sorted(directory.iterdir())) for directory in class_directories}
    for directory in known_directories:
        (gallery_directory / directory.name).mkdir(parents=True)
        for path in paths_by_class[directory][:shots]:
            shutil.copy(path, gallery_directory / directory.name)
    items, item_directory = [], None
    for _ in range(ITEM_COUNT):
        item_directory = rng.choice([directory for directory in class_directories if directory != item_directory])
        view_paths = rng.choice(paths_by_class[item_directory][shots:], len(STATION_CAMERAS), replace=False)
        items.append((item_directory.name if item_directory in known_directories else None, view_paths))
    return items


def collect_left_events(gallery_directory, config_path, items):
    """Return the `left` events of the station, and of a separate camera that gets each item's first view."""
    config_path.write_text(f"[stations.{STATION}]\ncameras = {list(STATION_CAMERAS)}")
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(start_daemon("--gallery", gallery_directory, "--config", config_path))
        events = stack.enter_context(fewsight.Subscriber(daemon.results_address, results=False, timeout=0.5))
        results = stack.enter_context(fewsight.Subscriber(daemon.results_address, events=False, timeout=20))
        camera_names = (*STATION_CAMERAS, SINGLE_CAMERA)
        cameras = [stack.enter_context(fewsight.Camera(name, daemon.lossless_endpoint)) for name in camera_names]
        for item_index, (_, view_paths) in enumerate(items):
            for frame_index in range(FRAMES_PER_ITEM):
                for camera, path in zip(cameras, [*view_paths, view_paths[0]], strict=True):
                    camera.send(path.read_bytes(), time=item_index + frame_index * FRAME_INTERVAL_S)
                assert all("objects" in next(results) for _ in cameras)
        daemon.process.terminate()  # Shutdown emits the last item's `left` event.
        daemon.process.wait()
        return [event for event in events if event["event"] == "left"]


def measure_station():
    rows = []
    for shots in (1, 5):
        correct_counts, single_event_counts = Counter(), Counter()
        for seed in range(TRIAL_COUNT):
            with tempfile.TemporaryDirectory() as temporary_directory:
                gallery_directory = Path(temporary_directory, "gallery")
                items = sample_items(np.random.default_rng(seed), shots, gallery_directory)
                events = collect_left_events(gallery_directory, Path(temporary_directory, "config.toml"), items)
            for source in (SINGLE_CAMERA, STATION):
                source_events = [event for event in events if event["camera"] == source]
                for item_index, (true_label, _) in enumerate(items):
                    labels = [event["label"] for event in source_events if int(event["time"]) == item_index]
                    correct_counts[source] += labels == [true_label]
                    single_event_counts[source] += len(labels) == 1
        for source in (SINGLE_CAMERA, STATION):
            counts = correct_counts[source], single_event_counts[source]
            rows.append((shots, source, *(f"{count / TRIAL_COUNT / ITEM_COUNT:.1%}" for count in counts)))
    title = f"{TRIAL_COUNT} trials of {ITEM_COUNT} ETH-80 items"
    print_table(title, ("shots", "", "correct", "exactly one event"), rows)


CASES = {"latency": measure_latency, "station": measure_station}

if __name__ == "__main__":
    for case_name in sys.argv[1:] or CASES:
        CASES[case_name]()
