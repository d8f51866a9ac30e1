"""Throughput with other inputs and options: the change gate, raw formats, camera counts, boxes and presets."""

import functools
import math

import numpy as np

from fewsight.bench.load_generator import LoadSpec
from frames import FRAME_SIZES, create_box_grid, encode_distinct_frames, encode_raw_frames, encode_static_video
from harness.benchmark_run import RELEASE, Contestant
from harness.contestants import PLAIN_SCRIPT, compute_max_in_flight, start_daemons, start_script
from harness.load import FPS, MEAN_FPS, ServerLoad, collect_results

CAMERA_COUNT = 4
VIDEO_MAX_IN_FLIGHT = 8
RAW_MAX_IN_FLIGHT = 16  # A raw 1080p frame takes up to 6 MB.
NO_GATE_SUFFIX = " --no-gate"


def measure_gate(run):
    """Play a whole video in each round, so that every contestant gets the same static and changing parts."""
    payloads, camera_fps, gallery_directory = encode_static_video()
    gated_daemons = start_daemons(run, gallery_directory=gallery_directory)
    ungated_daemons = start_daemons(run, "--no-gate", gallery_directory=gallery_directory)
    servers = {
        **gated_daemons,
        **{name + NO_GATE_SUFFIX: daemon for name, daemon in ungated_daemons.items()},
        PLAIN_SCRIPT: start_script(run, gallery_directory=gallery_directory),
    }
    labels_by_name = {}

    def play_video(name, _duration_s):
        results, elapsed_s = collect_results(
            servers[name], payloads, max_in_flight=VIDEO_MAX_IN_FLIGHT, camera_fps=camera_fps
        )
        labels_by_name[name] = [[item["label"] for item in result["objects"]] for result in results]
        return {FPS: len(payloads) / elapsed_s}

    contestants = {
        name: Contestant(
            functools.partial(play_video, name), functools.partial(server.wait_until_ready, server.is_ready)
        )
        for name, server in servers.items()
    }
    measurements = run.run_interleaved(contestants)
    rows = {}
    for name in measurements:
        rows[name] = {
            FPS: measurements.compute_median(name, FPS),
            f"x {PLAIN_SCRIPT}": measurements.compute_ratio(name, PLAIN_SCRIPT, FPS),
        }
        if name + NO_GATE_SUFFIX in labels_by_name:
            frame_counts = servers[name].get_status()["frames"]
            label_pairs = zip(labels_by_name[name], labels_by_name[name + NO_GATE_SUFFIX], strict=True)
            rows[name]["gated %"] = 100 * frame_counts["gated"] / frame_counts["answered"]
            rows[name]["% of labels as without the gate"] = 100 * np.mean([a == b for a, b in label_pairs])
    run.report(f"A fixed camera, 1080p JPEG with noise, {run.device}", rows)


def measure_formats(run):
    daemons, workloads = start_daemons(run), {}
    for pixel_format in ("bgr", "nv12", "yuyv"):
        payloads, header = encode_raw_frames(FRAME_SIZES["1080p"], pixel_format)
        workloads[pixel_format] = daemons, LoadSpec(payloads, CAMERA_COUNT, header)
    _compare_workloads(run, f"Raw 1080p, {CAMERA_COUNT} cameras", workloads, max_in_flight=RAW_MAX_IN_FLIGHT)


def measure_camera_counts(run):
    daemons, jpegs = start_daemons(run), encode_distinct_frames(FRAME_SIZES["480p"])
    workloads = {"1 camera": (daemons, LoadSpec(jpegs, 1)), "64 cameras": (daemons, LoadSpec(jpegs, 64))}
    _compare_workloads(run, "480p JPEG", workloads)


def measure_boxes(run):
    size = FRAME_SIZES["1080p"]
    daemons, jpegs, workloads = start_daemons(run), encode_distinct_frames(size), {}
    for boxes_per_row, camera_count in ((4, CAMERA_COUNT), (10, 1)):
        boxes = create_box_grid(size, boxes_per_row)
        workloads[f"{len(boxes)} boxes"] = daemons, LoadSpec(jpegs, camera_count, {"boxes": boxes})
    _compare_workloads(run, "1080p JPEG with boxes", workloads, max_in_flight=2 * run.core_count, metric=MEAN_FPS)


def measure_presets(run):
    spec = LoadSpec(encode_distinct_frames(FRAME_SIZES["480p"]), CAMERA_COUNT)
    presets = ("fast", "default", "stock", "accurate")
    workloads = {f"--model {preset}": (start_daemons(run, model=preset), spec) for preset in presets}
    _compare_workloads(run, f"480p JPEG, {CAMERA_COUNT} cameras", workloads)


def _compare_workloads(run, title, workloads, *, max_in_flight=None, metric=FPS):
    """`workloads` maps a name to the daemons of all checkouts and the `LoadSpec` that they receive."""
    max_in_flight = max_in_flight or compute_max_in_flight(run.device, run.core_count)
    contestants = {
        f"{workload_name}, {name}": ServerLoad(run, [daemon], spec, max_in_flight=max_in_flight)
        for workload_name, (daemons, spec) in workloads.items()
        for name, daemon in daemons.items()
    }
    measurements = run.run_interleaved(contestants)
    rows = {}
    for key in measurements:
        workload_name = key.rpartition(", ")[0]
        boxes, fps = workloads[workload_name][1].header.get("boxes"), measurements.compute_median(key, metric)
        rows[key] = {
            FPS: fps,
            "objects/s": fps * len(boxes) if boxes else math.nan,
            f"x {RELEASE}": measurements.compute_ratio(key, f"{workload_name}, {RELEASE}", metric),
        }
    run.report(f"{title}, {run.device}", rows)
