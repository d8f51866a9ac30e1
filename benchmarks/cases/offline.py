"""Throughput without a daemon: `scan`, the Python API and the OSLO kernel."""

import functools
import subprocess
import time

import numpy as np

import fewsight
import repository_path  # noqa: F401
from baselines.plain_script import ASSIGNMENT_TEMPERATURE, INLIER_TEMPERATURE, OSLO_ITERATIONS
from fewsight.server.subprocess import FEWSIGHT_COMMAND
from frames import FRAME_SIZES, create_grocery_gallery, load_distinct_images
from harness.benchmark_run import RELEASE, Contestant
from harness.load import FPS
from tests.helpers.datasets import DATA_DIRECTORY

SCAN_INPUTS = ("grocery", "videos/bottles.mp4")
OSLO_CLASS_COUNT, OSLO_SHOTS, OSLO_QUERY_COUNT, OSLO_EMBEDDING_DIM = 5, 5, 150, 1280


def measure_scan(run):
    gallery_directory = create_grocery_gallery()

    def time_scan(checkout, path, _duration_s=None):
        options = [f"--gallery={gallery_directory}", f"--model={run.model_path}", f"--device={run.device}"]
        start_time = time.perf_counter()
        completed = subprocess.run(
            [*FEWSIGHT_COMMAND, "scan", "--json", *options, path],
            env=checkout.create_environment(),
            capture_output=True,
        )
        elapsed_s = time.perf_counter() - start_time
        if completed.returncode:
            raise RuntimeError(f"scan exited with status {completed.returncode}: {completed.stderr.decode()}")
        frame_count = sum(b'"objects"' in line for line in completed.stdout.splitlines())
        return {FPS: frame_count / elapsed_s, "frames": frame_count}

    contestants = {
        f"{input_name}, {name}": Contestant(
            functools.partial(time_scan, checkout, DATA_DIRECTORY / input_name),
            prepare=functools.partial(time_scan, checkout, gallery_directory),
        )
        for input_name in SCAN_INPUTS
        for name, checkout in run.checkouts.items()
    }
    measurements = run.run_interleaved(contestants)
    rows = {
        key: {
            "frames": int(measurements.compute_median(key, "frames")),
            FPS: measurements.compute_median(key, FPS),
            f"x {RELEASE}": measurements.compute_ratio(key, f"{key.rpartition(', ')[0]}, {RELEASE}", FPS),
        }
        for key in measurements
    }
    run.report(f"scan, including startup, {run.device}", rows)


def measure_python_api(run):
    recognizer = fewsight.Recognizer(create_grocery_gallery(), model=str(run.model_path), device=run.device)

    def recognize_each(images):
        for image in images:
            recognizer.recognize(image)

    contestants = {}
    for size_name, size in FRAME_SIZES.items():
        images = [np.ascontiguousarray(bgr[..., ::-1]) for bgr in load_distinct_images(size)]
        for method_name, process_images in (("recognize", recognize_each), ("embed", recognizer.embed)):
            contestant = _create_call_contestant(functools.partial(process_images, images), len(images))
            contestants[f"Recognizer.{method_name}, {size_name}"] = contestant
    measurements = run.run_interleaved(contestants)
    rows = {name: {FPS: 1e6 / measurements.compute_median(name, "us")} for name in measurements}
    run.report(f"Python API, RGB arrays, {run.device}", rows)


def measure_oslo(run):
    import torch
    from torch.nn.functional import normalize

    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(OSLO_CLASS_COUNT), OSLO_SHOTS)
    support, queries = (
        rng.random((count, OSLO_EMBEDDING_DIM), np.float32) for count in (len(labels), OSLO_QUERY_COUNT)
    )

    @torch.inference_mode()
    def solve_in_pytorch(support, one_hot_labels, queries):
        mean = (support.sum(0) + queries.sum(0)) / (len(support) + len(queries))
        support, queries = normalize(support - mean), normalize(queries - mean)
        support_sums = centroids = one_hot_labels.T @ support
        assignments = torch.full((len(queries), len(centroids)), 1 / len(centroids))
        for _ in range(OSLO_ITERATIONS):
            similarities = queries @ normalize(centroids).T
            inlier_scores = ((assignments * similarities).sum(1, keepdim=True) / INLIER_TEMPERATURE).sigmoid()
            assignments = (inlier_scores * similarities / ASSIGNMENT_TEMPERATURE).softmax(1)
            centroids = support_sums + (inlier_scores * assignments).T @ queries
        return (queries @ normalize(centroids).T).softmax(1), 1 - inlier_scores

    tensors = torch.from_numpy(support), torch.eye(OSLO_CLASS_COUNT)[labels], torch.from_numpy(queries)
    expected_probabilities, _ = solve_in_pytorch(*tensors)
    np.testing.assert_allclose(fewsight.oslo(support, labels, queries).probabilities, expected_probabilities, atol=1e-5)
    measurements = run.run_interleaved(
        {
            "fewsight.oslo": _create_call_contestant(lambda: fewsight.oslo(support, labels, queries)),
            "PyTorch": _create_call_contestant(lambda: solve_in_pytorch(*tensors)),
        }
    )
    rows = {
        name: {
            "us": measurements.compute_median(name, "us"),
            "speedup over PyTorch": measurements.compute_ratio("PyTorch", name, "us"),
        }
        for name in measurements
    }
    run.report(f"OSLO, {len(labels)} + {OSLO_QUERY_COUNT} vectors of {OSLO_EMBEDDING_DIM}, cpu", rows)


def _create_call_contestant(function, items_per_call=1):
    """Return a contestant that calls `function` repeatedly, and measures the microseconds per item."""

    def measure(duration_s):
        call_count, start_time = 0, time.perf_counter()
        while (elapsed_s := time.perf_counter() - start_time) < duration_s:
            function()
            call_count += 1
        return {"us": 1e6 * elapsed_s / (call_count * items_per_call)}

    return Contestant(measure, prepare=function)
