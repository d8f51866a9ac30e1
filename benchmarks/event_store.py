"""The event store's query times, its cost in throughput, and its size at the retention limit. See docs/events.md.

python benchmarks/event_store.py [queries] [cost] [retention]
"""

import contextlib
import functools
import itertools
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np
import psutil
from msgspec.structs import replace

import fewsight
import repository_path  # noqa: F401
from fewsight.bench.load_generator import LoadSpec
from fewsight.cli.output import print_table
from fewsight.server import subprocess as daemon_subprocess
from fewsight.server.subprocess import FEWSIGHT_COMMAND, start_daemon
from frames import FRAME_SIZES, create_grocery_gallery, encode_distinct_frames, load_distinct_images
from harness.background_load import run_background_load
from tests.golden.images import KNOWN_LABELS, draw_image, encode_image, write_gallery
from tests.helpers.color_model import COLOR_MODEL_OPTIONS
from tests.helpers.events import START_TIME, create_new_event, open_store
from tests.helpers.peers import create_http_client, read_metric

EVENT_COUNT, CLASS_COUNT, STORED_CAMERA_COUNT, DAY_S = 1_000_000, 50, 8, 86_400
OBJECTS_PER_TRANSACTION, QUERY_REPEAT_COUNT = 2000, 5
UNKNOWN_FRACTION, UNEXPECTED_FRACTION = 0.05, 0.01

EVENTS_PER_SECOND, LOAD_CAMERA_COUNT, OVERLOAD_FPS = 200, 4, 600
ROUND_COUNT, ROUND_S, SETTLE_S = 12, 2.5, 0.3

RETENTION_GB, RETENTION_EVENT_COUNT, RETENTION_EVENTS_PER_SECOND, SAMPLE_COUNT = 0.02, 60_000, 1000, 6


def fill_store(state_directory):
    """Store `EVENT_COUNT` events, all in one day: the worst case for a day's report."""
    rng, object_count = Random(0), EVENT_COUNT // 2
    with open_store(state_directory) as store:
        for first_track in range(0, object_count, OBJECTS_PER_TRANSACTION):
            events = []
            for track in range(first_track, first_track + OBJECTS_PER_TRANSACTION):
                label = None if rng.random() < UNKNOWN_FRACTION else f"class {rng.randrange(CLASS_COUNT)}"
                fields = {"camera": f"camera {rng.randrange(STORED_CAMERA_COUNT)}", "track": track}
                fields["time"] = START_TIME + DAY_S * track / object_count
                fields["because"] = "other label" if rng.random() < UNEXPECTED_FRACTION else None
                events += [create_new_event(store, kind, label, **fields) for kind in ("appeared", "left")]
            store.append_events(events)
        store.mark_stopped()


def measure_queries():
    day = {"since": START_TIME, "until": START_TIME + DAY_S}
    requests = {
        "no filter": ("/api/events", {}),
        "an early hour": ("/api/events", {"since": START_TIME + 3600, "until": START_TIME + 7200}),
        "camera, label and day": ("/api/events", {"camera": "camera 3", "label": "class 7", **day}),
        "camera, label and unexpected": ("/api/events", {"camera": "camera 3", "label": "class 7", "unexpected": True}),
        "unknown": ("/api/events", {"unknown": True}),
        "no match, so every object is read": ("/api/events", {"camera": "camera 3", "label": "absent", **day}),
        "the day's report": ("/api/report", day),
        "the day's report, by quarter of an hour": ("/api/report", {"interval": "15m", **day}),
        "the report of an unaligned day": ("/api/report", {key: value + 777 for key, value in day.items()}),
    }
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        fill_store(state_directory := Path(directory, "state"))
        options = "--gallery", write_gallery(Path(directory, "gallery")), "--state", state_directory
        with start_daemon(*options, *COLOR_MODEL_OPTIONS) as daemon, create_http_client(daemon) as client:
            for name, (path, parameters) in requests.items():
                responses = [client.get(path, params=parameters).raise_for_status() for _ in range(QUERY_REPEAT_COUNT)]
                rows.append((name, f"{np.median([1000 * r.elapsed.total_seconds() for r in responses]):.0f}"))
        command = [*FEWSIGHT_COMMAND, "report", *options, "--json", *(f"--{key}={value}" for key, value in day.items())]
        start_time = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        rows.append(("`fewsight report`, with its start", f"{1000 * (time.perf_counter() - start_time):.0f}"))
        size_mb = (state_directory / "events.sqlite").stat().st_size / 1e6
    print_table(f"{EVENT_COUNT:,} events in one day, {size_mb:.0f} MB", ("", "p50 ms"), rows)


def create_event_records(pipeline):
    """Return real `left` records of grocery photos. The unknown ones make up `UNKNOWN_FRACTION`."""
    from fewsight.imaging.frame import Frame
    from fewsight.imaging.image import DecodedImage
    from fewsight.pipeline.batches import EndTask, FrameTask

    records = []
    for index, image in enumerate(load_distinct_images(FRAME_SIZES["480p"], 60)):
        stream = pipeline.create_stream("source")
        for timestamp in (0, 1):
            pipeline.process_task(FrameTask.create(stream, Frame("", DecodedImage.from_bgr(image), time=timestamp)))
        record = pipeline.process_task(EndTask.create(stream, "stopped")).events[-1]
        is_unknown, verdict = index % round(1 / UNKNOWN_FRACTION) == 0, record.event.verdict
        verdict = replace(verdict, unknown=is_unknown, label=None if is_unknown else verdict.nearest)
        records.append(replace(record, event=replace(record.event, verdict=verdict)))
    return records


def run_daemon_with_event_source():
    """Run `fewsight serve`, in which SIGUSR1 starts and stops a source of `EVENTS_PER_SECOND` further events."""
    from fewsight.server.station_aggregator import StationAggregator

    is_enabled, initialize = threading.Event(), StationAggregator.__init__

    def add_events(aggregator, records):
        """Four objects are in view at once. Each has another best crop when it leaves, so both are encoded."""
        next_time, records = 0, itertools.cycle(records)
        for track in itertools.count(1):
            is_enabled.wait()
            next_time = max(next_time + 2 / EVENTS_PER_SECOND, time.monotonic() - SETTLE_S)
            time.sleep(max(0, next_time - time.monotonic()))
            record = next(records)
            for kind, event_track in (("appeared", track + 4), ("left", track)):
                event = replace(record.event, event=kind, track=event_track)
                aggregator.add_event("source", replace(record, event=event, best=replace(record.best)))

    def initialize_with_source(aggregator, pipeline, *arguments):
        initialize(aggregator, pipeline, *arguments)
        threading.Thread(target=add_events, args=(aggregator, create_event_records(pipeline)), daemon=True).start()

    signal.signal(signal.SIGUSR1, lambda *_: is_enabled.clear() if is_enabled.is_set() else is_enabled.set())
    with mock.patch.object(StationAggregator, "__init__", initialize_with_source):
        runpy.run_module("fewsight", run_name="__main__")


def measure_round(daemon, client):
    """Return the daemon's frames a second and events a second. Then switch the source of events."""

    def read_counts():
        entries = client.get("/api/events", params={"camera": "source", "limit": 1}).json()
        return daemon.get_status()["frames"]["answered"], entries[0]["event"]["number"] if entries else 0

    time.sleep(SETTLE_S)
    start_counts, start_time = read_counts(), time.perf_counter()
    time.sleep(ROUND_S)
    rates = np.subtract(read_counts(), start_counts) / (time.perf_counter() - start_time)
    daemon.process.send_signal(signal.SIGUSR1)
    return rates


def measure_cost():
    spec = LoadSpec(encode_distinct_frames(FRAME_SIZES["480p"]), LOAD_CAMERA_COUNT)
    with (
        mock.patch.object(daemon_subprocess, "FEWSIGHT_COMMAND", (sys.executable, __file__)),
        start_daemon("--gallery", create_grocery_gallery()) as daemon,
        run_background_load(daemon, spec, OVERLOAD_FPS),
        create_http_client(daemon) as client,
    ):
        fps, event_rates = np.transpose([measure_round(daemon, client) for _ in range(2 * ROUND_COUNT + 1)])
        skipped_count = read_metric(daemon, "snapshots_skipped_total")
    # Dividing by the mean of the rounds before and after cancels drift of the host's speed.
    costs = 1 - 2 * fps[1::2] / (fps[:-1:2] + fps[2::2])
    quartiles = " to ".join(f"{cost:.1%}" for cost in np.quantile(costs, (0.25, 0.75)))
    row = f"{np.median(fps[::2]):.0f}", f"{np.median(event_rates[1::2]):.0f}", f"{np.median(costs):.1%}", quartiles
    columns = "fps without events", "events a second", "median cost", "quartiles", "images skipped"
    print_table(f"{LOAD_CAMERA_COUNT} cameras that overload the daemon", columns, [(*row, f"{skipped_count:.0f}")])


def measure_retention():
    """Each frame replaces its camera's object, which gives two events."""
    jpegs, rows = [encode_image(draw_image(label), ".jpg") for label in (*KNOWN_LABELS * 3, "yellow")], []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (config_path := directory / "config.toml").write_text(f"[retention]\nmax_size_gb = {RETENTION_GB}")
        options = "--gallery", write_gallery(directory / "gallery"), "--state", directory / "state"
        with (
            start_daemon(*options, "--config", config_path, "--sink", "/dev/null", *COLOR_MODEL_OPTIONS) as daemon,
            fewsight.Camera("belt", daemon.lossless_endpoint) as camera,
        ):
            frame_count, start_time = RETENTION_EVENT_COUNT // 2, time.monotonic()
            for index in range(1, frame_count + 1):
                camera.send(jpegs[index % len(jpegs)], time=START_TIME + index)
                time.sleep(max(0, start_time + 2 * index / RETENTION_EVENTS_PER_SECOND - time.monotonic()))
                if index % (frame_count // SAMPLE_COUNT) == 0:
                    rows.append(sample_sizes(daemon, directory / "state"))
    columns = "events delivered", "store MB", "state directory MB", "resident MB"
    print_table(f"A limit of {1000 * RETENTION_GB:.0f} MB", columns, rows)


def sample_sizes(daemon, state_directory):
    directory_bytes = 0
    for path in state_directory.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            directory_bytes += 512 * path.stat().st_blocks
    read_value = functools.partial(read_metric, daemon)
    sizes = read_value("event_store_bytes"), directory_bytes, psutil.Process(daemon.process.pid).memory_info().rss
    return f"{read_value('sink_sent_total'):.0f}", *(f"{size / 1e6:.1f}" for size in sizes)


CASES = {"queries": measure_queries, "cost": measure_cost, "retention": measure_retention}

if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        run_daemon_with_event_source()
    else:
        for case_name in sys.argv[1:] or CASES:
            CASES[case_name]()
