"""Measure how many cameras a host sustains, and the latency at each load level."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from fewsight.bench.load_generator import LoadResult, LoadSpec, measure_load
from fewsight.core.geometry import Size
from fewsight.demo.synthetic_images import KNOWN_OBJECTS, UNKNOWN_OBJECTS, render_object, write_gallery
from fewsight.evaluation.reporting import Report, Table
from fewsight.server.subprocess import DaemonProcess, start_daemon
from fewsight.utils.progress import track_progress

_LOAD_FRACTIONS = (0.1, 0.25, 0.5, 0.7, 0.85, 1.0, 1.5)  # Of the peak throughput.
_MIN_SUSTAINED_FRACTION = 0.98  # Of the offered frame rate.
_SATURATION_CAMERA_COUNT, _SATURATION_MAX_IN_FLIGHT = 4, 256
_DISTINCT_FRAME_COUNT = 24
_JPEG_QUALITY = 85


@dataclass(frozen=True)
class LoadLevel:
    camera_count: int
    result: LoadResult


def measure_capacity(
    gallery: Path | None, serve_options: Sequence[str], frame_size: Size, camera_fps: float, duration_s: float
) -> Report:
    """Start a daemon, measure its peak throughput, and then its latency at fractions of that peak.

    Consecutive frames differ, so that the change gate reuses no embedding. `duration_s` applies to each load level.
    """
    rng = np.random.default_rng(0)
    payloads = _render_jpegs(frame_size, rng)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        start_daemon("--gallery", gallery or write_gallery(Path(temporary_directory), rng), *serve_options) as daemon,
    ):
        peak_fps = measure_load(
            daemon.lossless_endpoint,
            daemon.results_address,
            LoadSpec(payloads, _SATURATION_CAMERA_COUNT),
            duration_s,
            max_in_flight=_SATURATION_MAX_IN_FLIGHT,
        ).throughput_fps
        status = daemon.get_status()
        camera_counts = sorted({max(1, round(peak_fps * fraction / camera_fps)) for fraction in _LOAD_FRACTIONS})
        levels = [
            _measure_level(daemon, LoadSpec(payloads, camera_count, camera_fps=camera_fps), duration_s)
            for camera_count in track_progress(camera_counts, "Adding cameras")
        ]
    return _create_report(frame_size, camera_fps, peak_fps, status, levels)


def _render_jpegs(frame_size: Size, rng: np.random.Generator) -> list[bytes]:
    names = [*KNOWN_OBJECTS, *UNKNOWN_OBJECTS]
    images = (render_object(names[index % len(names)], rng, frame_size) for index in range(_DISTINCT_FRAME_COUNT))
    return [cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes() for image in images]


def _measure_level(daemon: DaemonProcess, spec: LoadSpec, duration_s: float) -> LoadLevel:
    total_fps = spec.camera_count * spec.camera_fps
    result = measure_load(daemon.live_endpoint, daemon.results_address, spec, duration_s, total_fps=total_fps)
    return LoadLevel(spec.camera_count, result)


def _create_report(
    frame_size: Size, camera_fps: float, peak_fps: float, status: Mapping[str, Any], levels: Sequence[LoadLevel]
) -> Report:
    sustained_camera_counts = [
        level.camera_count
        for level in levels
        if level.result.throughput_fps >= _MIN_SUSTAINED_FRACTION * level.camera_count * camera_fps
    ]
    max_camera_count = max(sustained_camera_counts, default=0)
    frame_count = status["frames"]["answered"]
    stage_times_ms = {stage: 1000 * seconds / frame_count for stage, seconds in status["stage_seconds"].items()}
    # These keys are the output format of `bench --json`.
    loads = [
        {
            "cameras": level.camera_count,
            "offered_per_s": level.result.offered_fps,
            "answered_per_s": level.result.throughput_fps,
            "p50_ms": level.result.p50_ms,
            "p99_ms": level.result.p99_ms,
        }
        for level in levels
    ]
    data = {
        "provider": status["provider"],
        "frames_per_s": peak_fps,
        "cameras": max_camera_count,
        "loads": loads,
        "stages": [{"stage": stage, "ms": time_ms} for stage, time_ms in stage_times_ms.items()],
    }
    tables = [
        Table(
            "Latency by load",
            ["cameras", "offered fps", "processed fps", "p50 ms", "p99 ms"],
            [[str(camera_count), *(f"{x:.1f}" for x in values)] for camera_count, *values in map(dict.values, loads)],
        ),
        Table("Time per frame", ["stage", "ms"], [[stage, f"{ms:.2f}"] for stage, ms in stage_times_ms.items()]),
    ]
    notes = [
        f"Peak throughput is {peak_fps:.0f} fps on {status['provider']}, with the load generator on the same host.",
        f"The daemon sustained {max_camera_count} cameras at {camera_fps:g} fps. Above that, it drops stale frames.",
    ]
    title = f"{frame_size[0]}x{frame_size[1]} JPEG, distinct frames"
    return Report(title, data, tables, lambda: [_render_latency_plot(levels)], notes)


def _render_latency_plot(levels: Sequence[LoadLevel]) -> str:
    from fewsight.evaluation.plots import create_axes, render_svg

    axes = create_axes("Latency by load", "offered load (fps)", "latency from send to result (ms)", (7, 4.2))
    offered_fps = [level.result.offered_fps for level in levels]
    axes.plot(offered_fps, [level.result.p99_ms for level in levels], "s-", label="p99")
    axes.plot(offered_fps, [level.result.p50_ms for level in levels], "o-", label="p50")
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return render_svg(axes)
