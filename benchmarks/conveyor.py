"""Counts, labels and throughput on conveyors. See docs/tracking.md.

python benchmarks/conveyor.py [clips] [events] [frame_rates] [faults] [gallery_transform] [throughput] [--find objects]
"""

import argparse
import itertools
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import cv2
import numpy as np

import fewsight
import repository_path  # noqa: F401
from fewsight.bench.load_generator import LoadSpec, measure_load
from fewsight.cli.output import print_table
from fewsight.config.settings import Settings
from fewsight.gallery.augmentation import GALLERY_TRANSFORMS
from fewsight.gallery.embedding import IDENTITY_TRANSFORM
from fewsight.imaging.frame import Frame
from fewsight.imaging.video import VideoReader
from fewsight.pipeline.batches import FrameTask
from fewsight.pipeline.pipeline import Pipeline
from fewsight.pipeline.stages import decode_frames
from fewsight.server.subprocess import start_daemon
from fewsight.utils.system import count_usable_cores
from frames import FRAME_SIZES, create_grocery_gallery, encode_distinct_frames
from tests.helpers.box_scene import BOX_SCENES, MIDDLE_LINE, track_detections
from tests.helpers.conveyor_scene import FPS, ConveyorScene, collect_events, collect_timed_events, score_events
from tests.helpers.datasets import DATA_DIRECTORY

DETECTORS = ("objects", "motion")
TRIAL_COUNT = 10
GALLERY_TRANSFORM_TRIAL_COUNT = 30
OBJECT_COUNT = 30
VISIBLE_OBJECT_COUNTS = (1, 3)
FRAME_STRIDES = (3, 7)
CLIPS = {"mixed-items.avi": (23.5, 7), "produce-belt.gif": (np.inf, 4)}  # Seconds to use, and the true count.
CLIP_STRIDES = (1, 2, 5)
MOTION_CROP_MODE = "square"
DURATION_S = 4
STILL_FRAME_COUNT = 50
EVENT_TIMEOUT_S = 3
EVENT_COLUMNS = ("appeared", "left", "changed", "correct", "trials with exact counts")


def decode_jpeg(jpeg):
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)


def summarize_scores(scores):
    exact_trial_count = sum(score.appeared_count == score.left_count == OBJECT_COUNT for score in scores)
    return *(f"{mean:.1f}" for mean in np.mean(scores, axis=0)), f"{exact_trial_count} of {len(scores)}"


def measure_clips(detectors):
    """Count the `left` events of real clips, also with only every second and fifth frame."""
    rows = []
    for find, (name, (duration_s, true_count)) in itertools.product(detectors, CLIPS.items()):
        recognizer, counts = fewsight.Recognizer(create_grocery_gallery(), find=find), []
        for stride in CLIP_STRIDES:
            recognizer.reset()
            frames = itertools.islice(VideoReader(DATA_DIRECTORY / "videos" / name), 0, None, stride)
            inputs = ((image.to_bgr(), time_s, None) for time_s, image in frames if time_s < duration_s)
            events = collect_timed_events(recognizer, inputs)
            counts.append(sum(event["event"] == "left" for event in events))
        rows.append((name, find, true_count, *counts))
    print_table("Objects counted", ("clip", "--find", "true", *(f"1 frame in {n}" for n in CLIP_STRIDES)), rows)


def collect_daemon_events(scene, gallery_directory, find):
    with (
        start_daemon("--gallery", gallery_directory, "--find", find) as daemon,
        fewsight.Subscriber(daemon.results_address, timeout=EVENT_TIMEOUT_S) as messages,
    ):
        with fewsight.Camera("conveyor", daemon.lossless_endpoint) as camera:
            for frame_index, jpeg in enumerate(scene.render_frames()):
                camera.send(jpeg, time=frame_index / FPS)
        return [message for message in messages if "event" in message]


def measure_events(detectors):
    rows = []
    for find, visible_count in itertools.product(detectors, VISIBLE_OBJECT_COUNTS):
        scores = []
        for seed in range(TRIAL_COUNT):
            scene = ConveyorScene.generate(seed, count=OBJECT_COUNT, in_view=visible_count)
            with tempfile.TemporaryDirectory() as gallery_directory:
                events = collect_daemon_events(scene, scene.write_gallery(Path(gallery_directory)), find)
            scores.append(score_events(scene, events))
        rows.append((find, visible_count, *summarize_scores(scores)))
    print_table(f"{OBJECT_COUNT} objects on a conveyor", ("--find", "in view", *EVENT_COLUMNS), rows)


def measure_frame_rates(_detectors):
    """Send the true boxes with a part of the frames, so that only the tracker and the classifier can err."""
    scores = {stride: [] for stride in FRAME_STRIDES}
    for seed in range(TRIAL_COUNT):
        scene = ConveyorScene.generate(seed, count=OBJECT_COUNT, in_view=max(VISIBLE_OBJECT_COUNTS))
        with tempfile.TemporaryDirectory() as gallery_directory:
            recognizer = fewsight.Recognizer(scene.write_gallery(Path(gallery_directory)))
            for stride in FRAME_STRIDES:
                recognizer.reset()
                frames = enumerate(scene.render_annotated_frames(stride))
                inputs = ((decode_jpeg(jpeg), index * stride / FPS, boxes) for index, (jpeg, boxes) in frames)
                scores[stride].append(score_events(scene, collect_timed_events(recognizer, inputs)))
    rows = [(f"{FPS / stride:.1f}", *summarize_scores(scores[stride])) for stride in FRAME_STRIDES]
    print_table(f"{OBJECT_COUNT} objects with the sender's boxes", ("frames a second", *EVENT_COLUMNS), rows)


def measure_faults(_detectors):
    """Track simulated boxes, without pixels. The errors are sums of each trial's absolute error."""
    rows = []
    for name, scene in BOX_SCENES.items():
        left_error = crossed_error = 0
        for seed in range(1000, 1000 + TRIAL_COUNT):
            _, events = track_detections(scene.generate_frames(seed), scene.fps, lines=MIDDLE_LINE)
            counts = Counter(event.direction or event.event for event in events)
            left_error += abs(counts["left"] - scene.count)
            crossed_error += abs(counts["forward"] - scene.count) + counts["backward"]
        rows.append((name, TRIAL_COUNT * scene.count, left_error, crossed_error))
    print_table("Simulated detector faults", ("scene", "objects", "error of left", "error of crossed"), rows)


def measure_gallery_transform(_detectors):
    """Compare gallery images that are cropped like the detector's boxes with unmodified ones, on the same scenes."""
    transforms = {"cropped": GALLERY_TRANSFORMS[MOTION_CROP_MODE], "unmodified": IDENTITY_TRANSFORM}
    correct_counts = {name: [] for name in transforms}
    for seed in range(GALLERY_TRANSFORM_TRIAL_COUNT):
        scene = ConveyorScene.generate(seed, count=OBJECT_COUNT, in_view=max(VISIBLE_OBJECT_COUNTS))
        images = [decode_jpeg(jpeg) for jpeg in scene.render_frames()]
        with tempfile.TemporaryDirectory() as gallery_directory:
            scene.write_gallery(Path(gallery_directory))
            for name, transform in transforms.items():
                with mock.patch.dict(GALLERY_TRANSFORMS, {MOTION_CROP_MODE: transform}):
                    events = collect_events(fewsight.Recognizer(gallery_directory, find="motion"), images)
                correct_counts[name].append(score_events(scene, events).correct_count)
    rows = [(name, f"{np.mean(counts):.1f}") for name, counts in correct_counts.items()]
    print_table("Gallery transform", ("gallery images", f"correct of {OBJECT_COUNT}"), rows)


def measure_decoding_fps(gallery_directory, find, jpegs):
    """Return the rate of the decode stage alone, at the size that the detector needs, with a thread for each core."""
    pipeline = Pipeline(Settings(gallery_directory, find=find))
    stream, end_time = pipeline.create_stream(""), time.perf_counter() + DURATION_S

    def count_decoded_frames(_):
        for frame_count, jpeg in enumerate(itertools.cycle(jpegs)):
            if time.perf_counter() >= end_time:
                return frame_count
            decode_frames([FrameTask.create(stream, Frame("", jpeg))], pipeline.embedder.input_size)
        return 0

    with ThreadPoolExecutor() as pool:
        return sum(pool.map(count_decoded_frames, range(count_usable_cores()))) / DURATION_S


def measure_throughput(detectors):
    """Every frame has its own sensor noise, also in the empty and the still scene."""
    scene = ConveyorScene.generate(0, in_view=3)
    workloads = {
        "3 moving objects": list(scene.render_frames()),
        "1 moving object": list(ConveyorScene.generate(0, in_view=1).render_frames()),
        "3 still objects": [scene.render_still_frame(3) for _ in range(STILL_FRAME_COUNT)],
        "empty belt": [scene.render_still_frame(0) for _ in range(STILL_FRAME_COUNT)],
    }
    workloads_by_detector = {"frame": {"distinct images": encode_distinct_frames(FRAME_SIZES["480p"])}}
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        gallery_directory = scene.write_gallery(Path(directory))
        for find, jpegs_by_name in (dict.fromkeys(detectors, workloads) | workloads_by_detector).items():
            with start_daemon("--gallery", gallery_directory, "--find", find) as daemon:
                for name, jpegs in jpegs_by_name.items():
                    results = [
                        measure_load(
                            daemon.lossless_endpoint, daemon.results_address, LoadSpec(jpegs, count), DURATION_S
                        )
                        for count in (1, 4)
                    ]
                    rates = [
                        *(result.throughput_fps for result in results),
                        measure_decoding_fps(gallery_directory, find, jpegs),
                    ]
                    rows.append((find, name, *(f"{rate:.0f}" for rate in rates)))
    print_table("Frames per second, 480p JPEG", ("--find", "scene", "1 camera", "4 cameras", "decoding alone"), rows)


CASES = {
    "clips": measure_clips,
    "events": measure_events,
    "frame_rates": measure_frame_rates,
    "faults": measure_faults,
    "gallery_transform": measure_gallery_transform,
    "throughput": measure_throughput,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--find", action="append", help="a detector; by default objects and motion")
    arguments = parser.parse_args()
    for case_name in arguments.cases or CASES:
        CASES[case_name](arguments.find or DETECTORS)
