"""Whether `--model large` keeps up with a live conveyor. See docs/speed.md.

python benchmarks/cascade.py [--find objects] [--model large] [--seconds 30] [--lossless]

With --lossless no frame is dropped, so the counts and the CPU time are valid even on a busy host.
"""

import argparse
import dataclasses
import re
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

import numpy as np
import psutil

import fewsight
import repository_path  # noqa: F401
from fewsight.cli.output import print_table
from fewsight.server.subprocess import start_daemon
from tests.helpers.conveyor_scene import FPS, ConveyorScene, score_events

OBJECTS_PER_S = 3
RESULT_TIMEOUT_S = 10
_REFINE_COUNT_PATTERN = re.compile(r'^\w+_count\{stage="refine"\} (\S+)', re.MULTILINE)


def create_scene(duration_s):
    """Return a scene with at least OBJECTS_PER_S, whose objects alternate between two lanes."""
    scene = ConveyorScene.generate(0, count=round(duration_s * OBJECTS_PER_S))
    lanes = np.resize([scene.y_offsets.min(), scene.y_offsets.max()], len(scene.objects))
    return dataclasses.replace(scene, interval_frames=FPS // OBJECTS_PER_S, y_offsets=lanes)


def send_paced_frames(endpoint, jpegs):
    with fewsight.Camera("conveyor", endpoint) as camera:
        camera.wait_for_daemon(RESULT_TIMEOUT_S)
        start_time = time.perf_counter()
        for index, jpeg in enumerate(jpegs):
            time.sleep(max(0, start_time + index / FPS - time.perf_counter()))
            camera.send(jpeg, time=index / FPS)


def read_refiner_call_count(daemon):
    with urllib.request.urlopen(f"{daemon.url}/metrics") as response:
        match = _REFINE_COUNT_PATTERN.search(response.read().decode())
    return round(float(match[1])) if match else 0


def read_peak_memory_mb(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def measure_conveyor(model, find, duration_s, is_lossless):
    scene = create_scene(duration_s)
    jpegs = list(scene.render_frames())
    with tempfile.TemporaryDirectory() as directory:
        gallery = scene.write_gallery(Path(directory))
        with (
            start_daemon("--gallery", gallery, "--model", model, "--find", find, "--device", "cpu") as daemon,
            fewsight.Subscriber(daemon.results_address, timeout=RESULT_TIMEOUT_S) as subscriber,
        ):
            process = psutil.Process(daemon.process.pid)
            start_cpu_s = sum(process.cpu_times()[:2])
            endpoint = daemon.lossless_endpoint if is_lossless else daemon.live_endpoint
            sender = threading.Thread(target=send_paced_frames, args=(endpoint, jpegs))
            sender.start()
            messages = list(subscriber)
            sender.join()
            cpu_s = sum(process.cpu_times()[:2]) - start_cpu_s
            call_count, peak_mb = read_refiner_call_count(daemon), read_peak_memory_mb(process.pid)
    latencies_ms = [message["latency_ms"] for message in messages if "latency_ms" in message]
    score = score_events(scene, [message for message in messages if "event" in message])
    rows = [
        ("objects a second", f"{FPS / scene.interval_frames:.2f}"),
        ("frames processed", f"{len(latencies_ms)} of {len(jpegs)}"),
        ("objects counted", f"{score.left_count} of {len(scene.objects)}"),
        ("labels correct", f"{score.correct_count} of {len(scene.objects)}"),
        ("refiner calls for each object", f"{call_count / len(scene.objects):.2f}"),
        ("latency p50, p99 in ms", "{:.0f}, {:.0f}".format(*np.percentile(latencies_ms, [50, 99]))),
        ("cores used", f"{cpu_s / (len(jpegs) / FPS):.2f}"),
        ("peak memory in MB", f"{peak_mb:.0f}"),
    ]
    print_table(f"A 480p conveyor at {FPS} fps, with --model {model} --find {find}", ("", ""), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="large")
    parser.add_argument("--find", default="objects")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--lossless", action="store_true")
    arguments = parser.parse_args()
    measure_conveyor(arguments.model, arguments.find, arguments.seconds, arguments.lossless)
