"""A long run with 16 cameras that restart, gallery changes, and 1% invalid messages. See docs/limits.md.

python benchmarks/soak.py [MINUTES]
"""

import itertools
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import httpx2
import msgpack
import numpy as np
import psutil
import zmq

import fewsight
from fewsight.cli.output import print_table
from fewsight.server.subprocess import start_daemon
from frames import FRAME_SIZES, create_grocery_gallery, encode_distinct_frames

DEFAULT_MINUTES = 30
CAMERA_COUNT, LOSSLESS_CAMERA_COUNT, CAMERA_FPS = 16, 4, 8
INVALID_MESSAGE_FRACTION = 0.01
FRAMES_PER_OBJECT = 6  # Enough for events, and for unknown objects to be stored.
OBJECT_STRIDE, CAMERA_STRIDE = 7, 13  # Through the frames. Both are coprime with the frame count.
RESTART_INTERVAL_S, RENAME_PROBABILITY = 5, 0.5
ENROLLMENT_INTERVAL_S, ENROLLED_CLASS_COUNT, IMAGES_PER_CLASS = 10, 10, 3
PERIOD_COUNT = 10
RESULTS_PER_MEMORY_SAMPLE = 100
DROP_REASONS = ("stale", "over budget", "too many cameras", "no camera name")


class RawCamera:
    """Writes the wire protocol directly, so that it can send messages that `fewsight.Camera` rejects."""

    def __init__(self, daemon, name, is_lossless):
        self.name, self.is_lossless = name, is_lossless
        self.socket = zmq.Context.instance().socket(zmq.PUSH if is_lossless else zmq.PUB)
        self.socket.connect((daemon.lossless_endpoint if is_lossless else daemon.live_endpoint).partition(":")[2])
        self._sequence = itertools.count()

    def send(self, jpeg, rng):
        """Return whether the message has a valid camera name, and therefore gets a result or an error."""
        name, header = self.name.encode(), {"seq": next(self._sequence), "time": time.time()}
        parts = [name, header, jpeg]
        if rng.random() < INVALID_MESSAGE_FRACTION:
            invalid_messages = [
                [name, header, jpeg[: len(jpeg) // 2]],
                [name, header, rng.bytes(5000)],
                [name, header | {"boxes": [[0, 0, float("nan"), 9]]}, jpeg],
                [name, header | {"format": "bgr", "width": 10**6, "height": 10**6}, jpeg],
                [name, [1, 2], jpeg],
                [name, header],
                [b"\xff", header, jpeg],
            ]
            parts = invalid_messages[rng.integers(len(invalid_messages))]
        self.socket.send_multipart([part if isinstance(part, bytes) else msgpack.packb(part) for part in parts])
        return parts[0] == name


def send_frames(daemon, jpegs, duration_s, lossless_sent_counts):
    rng, total_fps = np.random.default_rng(0), CAMERA_COUNT * CAMERA_FPS
    names = (f"camera-{index}" for index in itertools.count())
    cameras = [RawCamera(daemon, next(names), index < LOSSLESS_CAMERA_COUNT) for index in range(CAMERA_COUNT)]
    start_time = time.monotonic()
    for step in range(int(duration_s * total_fps)):
        time.sleep(max(0, start_time + step / total_fps - time.monotonic()))
        if step % (RESTART_INTERVAL_S * total_fps) == 0:
            restart_index = rng.integers(CAMERA_COUNT)
            old_camera = cameras[restart_index]
            old_camera.socket.close()
            name = next(names) if rng.random() < RENAME_PROBABILITY else old_camera.name
            cameras[restart_index] = RawCamera(daemon, name, old_camera.is_lossless)
        frame_index, camera_index = divmod(step, CAMERA_COUNT)
        object_index = (frame_index + camera_index) // FRAMES_PER_OBJECT
        jpeg = jpegs[(object_index * OBJECT_STRIDE + camera_index * CAMERA_STRIDE) % len(jpegs)]
        camera = cameras[camera_index]
        if camera.send(jpeg, rng) and camera.is_lossless:
            lossless_sent_counts[camera.name] += 1


def edit_gallery(daemon, jpegs, stop_event, enrolled_labels):
    """Periodically add a class, label an unknown object, remove the oldest added class, and read the metrics."""
    with httpx2.Client(base_url=daemon.url, timeout=60) as client:
        while not stop_event.wait(ENROLLMENT_INTERVAL_S):
            class_index = len(enrolled_labels)
            label, jpeg = f"item {class_index}", jpegs[class_index % len(jpegs)]
            # Trailing bytes give each file a new digest, so that none is in the embedding cache.
            files = [("photos", jpeg + bytes([index, class_index % 256])) for index in range(IMAGES_PER_CLASS)]
            client.post(f"/api/classes/{label}/photos", files=files).raise_for_status()
            for group in client.get("/api/unknowns").json()[:1]:
                client.post(f"/api/unknowns/{group['id']}/name", json={"label": label}).raise_for_status()
            if class_index >= ENROLLED_CLASS_COUNT:
                client.delete(f"/api/classes/{enrolled_labels[-ENROLLED_CLASS_COUNT]}").raise_for_status()
            client.get("/metrics").raise_for_status()
            enrolled_labels.append(label)


def run_soak_test(minutes):
    """Return whether every frame is accounted for, no lossless frame was lost, and no gallery change failed."""
    duration_s, jpegs = 60 * minutes, encode_distinct_frames(FRAME_SIZES["480p"])
    lossless_sent_counts, result_counts, enrolled_labels = Counter(), Counter(), []
    latencies_by_period, memory_by_period = defaultdict(list), defaultdict(list)
    stop_event = threading.Event()
    with tempfile.TemporaryDirectory() as temporary_directory:
        gallery_directory = shutil.copytree(create_grocery_gallery(), Path(temporary_directory, "gallery"))
        with (
            start_daemon("--gallery", gallery_directory, "--sink", f"{temporary_directory}/events.jsonl") as daemon,
            fewsight.Subscriber(daemon.results_address, events=False, timeout=5) as results,
        ):
            sender_arguments = daemon, jpegs, duration_s, lossless_sent_counts
            threading.Thread(target=send_frames, args=sender_arguments, daemon=True).start()
            editor_arguments = daemon, jpegs, stop_event, enrolled_labels
            editor_thread = threading.Thread(target=edit_gallery, args=editor_arguments, daemon=True)
            editor_thread.start()
            start_time, process = time.monotonic(), psutil.Process(daemon.process.pid)
            for result in results:
                result_counts[result["camera"]] += 1
                period = min(int((time.monotonic() - start_time) / duration_s * PERIOD_COUNT), PERIOD_COUNT - 1)
                if "time" in result:
                    latencies_by_period[period].append(1000 * (time.time() - result["time"]))
                if result_counts.total() % RESULTS_PER_MEMORY_SAMPLE == 0:
                    memory_by_period[period].append(process.memory_info().rss / 1e6)
            has_editor_failed = not editor_thread.is_alive()
            stop_event.set()
            frame_counts = Counter(daemon.get_status()["frames"])

    rows = [
        (
            f"{minutes * (period + 1) / PERIOD_COUNT:g}",
            *(f"{latency_ms:.1f}" for latency_ms in np.percentile(latencies_ms, [50, 99])),
            f"{np.median(memory_by_period[period]):.0f}",
        )
        for period, latencies_ms in latencies_by_period.items()
    ]
    print_table(f"{CAMERA_COUNT} cameras at {CAMERA_FPS} fps", ("up to minute", "p50 ms", "p99 ms", "MB"), rows)
    received_count, result_count = frame_counts["received"], result_counts.total()
    dropped_count = sum(frame_counts[reason] for reason in DROP_REASONS)
    lost_count = sum(abs(count - result_counts[name]) for name, count in lossless_sent_counts.items())
    print(f"{received_count} received, {result_count} results ({frame_counts['bad']} errors), {dropped_count} dropped")
    print(f"Lossless frames: {lossless_sent_counts.total()} sent, {lost_count} lost")
    print(f"{len(result_counts)} camera names, {len(enrolled_labels)} enrollments")
    return received_count == result_count + dropped_count and lost_count == 0 and not has_editor_failed


if __name__ == "__main__":
    sys.exit(not run_soak_test(float(sys.argv[1]) if sys.argv[1:] else DEFAULT_MINUTES))
