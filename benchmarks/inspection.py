"""Accuracy and cost of `--inspect`. See docs/inspection.md.

python benchmarks/inspection.py [parts] [patchcore] [conveyor] [cost]
"""

import shutil
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from sklearn.metrics import roc_auc_score

import fewsight
import repository_path  # noqa: F401
from baselines import patchcore
from fewsight.cli.output import print_table
from fewsight.config.model import ModelConfig
from fewsight.core.anomaly import DEFAULT_ANOMALY_THRESHOLD
from fewsight.evaluation.defects import DefectTrial, evaluate_defects, list_part_images, read_crop, sample_gallery
from fewsight.inference.embedder import Embedder
from fewsight.inspection.inspector import Inspector
from tests.helpers import conveyor_scene
from tests.helpers.conveyor_scene import HEIGHT, PIXELS_PER_FRAME, SPRITE_SIZE, WIDTH
from tests.helpers.datasets import DATA_DIRECTORY

PARTS = ("hazelnut", "magnetic-tile", "solar-cell")
SHOT_COUNTS, BASELINE_SHOT_COUNTS = (1, 4, 8, 24), (1, 4, 8)
TRIAL_COUNT, SEED = 5, 0
METRICS = ("image_auroc", "pixel_auroc", "good_flagged", "defects_flagged")

CONVEYOR_OBJECTS = ("apple4", "pear4", "tomato4", "cup4", "car5", "cow4", "dog4", "horse4")
UPPER_VIEW_COUNT, GALLERY_SIZE = 13, 8  # ETH-80's first views are within 45 degrees of the vertical.
CONDITIONS = ("scratched", "good", "broken")  # The first part is damaged.
INTERVAL_FRAMES = 20
COST_REPEATS = 200


def print_rounded_table(title, columns, rows):
    cells = [
        [f"{value:.1f}".replace("nan", "") if isinstance(value, float) else value for value in row] for row in rows
    ]
    print_table(title, columns, cells)


def create_inspector():
    return Inspector(Embedder(ModelConfig(device="cpu")))


def compute_mean_metrics(trials):
    metrics = [trial.compute_metrics(DEFAULT_ANOMALY_THRESHOLD) for trial in trials]
    return [np.mean([values.get(name, np.nan) for values in metrics]) for name in METRICS]


def measure_parts():
    """The method was developed with every second image of each directory, so the others are also reported alone."""
    inspector, rows = create_inspector(), defaultdict(list)
    for part in PARTS:
        images = list_part_images(DATA_DIRECTORY / "defects" / part)
        unseen = {image for truth in (False, True) for image in [i for i in images if i.is_defective == truth][1::2]}
        for shot_count, trials in evaluate_defects(inspector, images, SHOT_COUNTS, TRIAL_COUNT, SEED).items():
            halves = [DefectTrial(t.gallery, {i: r for i, r in t.inspections.items() if i in unseen}) for t in trials]
            rows[shot_count].append([*compute_mean_metrics(trials), compute_mean_metrics(halves)[0]])
    table = [
        (shot_count, name, *values)
        for shot_count, by_part in rows.items()
        for name, values in zip((*PARTS, "mean"), (*by_part, np.mean(by_part, axis=0)), strict=True)
    ]
    print_rounded_table("Inspection", ("good images", "part", *METRICS, "image_auroc, unseen half"), table)


def measure_patchcore():
    inspector, rows = create_inspector(), []
    for part in PARTS:
        images = list_part_images(DATA_DIRECTORY / "defects" / part)
        features = (inspector.extract_features([read_crop(image.path, inspector)]) for image in images)
        patches = dict(zip(images, (patchcore.create_patches([m[0] for m in maps]) for maps in features), strict=True))
        aurocs = np.zeros((len(BASELINE_SHOT_COUNTS), TRIAL_COUNT))
        for row, trial_index in np.ndindex(aurocs.shape):
            gallery = sample_gallery(images, BASELINE_SHOT_COUNTS[row], SEED, trial_index)
            bank = patchcore.select_coreset(np.concatenate([patches[image] for image in gallery]))
            queries = [image for image in images if image not in gallery]
            scores = [patchcore.compute_score(patches[image], bank) for image in queries]
            aurocs[row, trial_index] = 100 * roc_auc_score([image.is_defective for image in queries], scores)
        rows.append(aurocs.mean(axis=1))
    table = [(name, *row) for name, row in zip((*PARTS, "mean"), (*rows, np.mean(rows, axis=0)), strict=True)]
    print_rounded_table("PatchCore, image AUROC", ("part", *(f"{count} good" for count in BASELINE_SHOT_COUNTS)), table)


def create_part(path, condition, rng):
    """Return a sprite at a random rotation, with a scratch or a missing piece unless it is good."""
    rotation = cv2.getRotationMatrix2D((SPRITE_SIZE / 2,) * 2, rng.uniform(0, 360), 1)
    bgr, alpha, gain = (
        cv2.warpAffine(layer, rotation, (SPRITE_SIZE,) * 2, borderMode=cv2.BORDER_REPLICATE)
        for layer in conveyor_scene.load_sprite(path)[:3]
    )
    depths = cv2.distanceTransform((alpha > 0.5).astype(np.uint8), cv2.DIST_L2, 3)
    if condition == "scratched":
        center, angle = rng.choice(np.argwhere(depths > 0.6 * depths.max()))[::-1], rng.uniform(0, np.pi)
        points = center + np.outer([-15, 0, 15], [np.cos(angle), np.sin(angle)]) + rng.normal(0, 2, (3, 2))
        level = 30 if bgr[center[1], center[0]].mean() > 128 else 225
        cv2.polylines(bgr, [points.astype(np.int32)], False, (level,) * 3, 1, cv2.LINE_AA)
    elif condition == "broken":
        center, angles = rng.choice(np.argwhere((depths > 0) & (depths < 2)))[::-1], np.arange(8) * np.pi / 4
        points = center + np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(14, 28, (8, 1))
        cv2.fillPoly(alpha, [points.astype(np.int32)], 0)
    return conveyor_scene.Sprite(bgr, alpha[..., None], gain[..., None], (0, 0, SPRITE_SIZE, SPRITE_SIZE))


def render_frame(background, placements):
    return cv2.imdecode(np.frombuffer(conveyor_scene.render_frame(background, placements), np.uint8), cv2.IMREAD_COLOR)


def render_conveyor(sprites, background, rng):
    y_offsets = rng.integers(20, HEIGHT - SPRITE_SIZE - 20, len(sprites))
    for frame_index in range(len(sprites) * INTERVAL_FRAMES + (WIDTH + 2 * SPRITE_SIZE) // PIXELS_PER_FRAME):
        x_offsets = (frame_index - 5 - np.arange(len(sprites)) * INTERVAL_FRAMES) * PIXELS_PER_FRAME - SPRITE_SIZE
        placements = [p for p in zip(sprites, x_offsets, y_offsets, strict=True) if -SPRITE_SIZE < p[1] < WIDTH]
        yield render_frame(background, placements)


def write_conveyor_gallery(directory, paths, background, is_from_camera, rng):
    directory.mkdir()
    for path in paths:
        if is_from_camera:
            frame = render_frame(background, [(create_part(path, "good", rng), 20, 20)])
            cv2.imwrite(directory / path.name, frame[: SPRITE_SIZE + 40, : SPRITE_SIZE + 40])
        else:
            shutil.copyfile(path, directory / path.name)


def run_conveyor(name, is_from_camera, rng):
    """Return (condition, event) for each part. The gallery has none of their viewpoints."""
    paths = rng.permutation(sorted((DATA_DIRECTORY / "eth" / name).iterdir())[:UPPER_VIEW_COUNT])
    parts = [(path, condition) for path in paths[GALLERY_SIZE:] for condition in CONDITIONS]
    background, events = conveyor_scene.generate_background(rng), []
    with tempfile.TemporaryDirectory() as directory:
        write_conveyor_gallery(Path(directory, name), paths[:GALLERY_SIZE], background, is_from_camera, rng)
        recognizer = fewsight.Recognizer(directory, find="motion", inspect=True, device="cpu")
        for frame in render_conveyor([create_part(*part, rng) for part in parts], background, rng):
            recognizer.recognize(frame)
            events += recognizer.events
    left_events = [event for event in (*events, *recognizer.finish()) if event.event == "left"]
    return list(zip((condition for _, condition in parts), left_events, strict=True))


def measure_conveyor():
    rows = []
    for gallery_source in ("the camera", "a studio"):
        rng = np.random.default_rng(SEED)
        runs = [run_conveyor(name, gallery_source == "the camera", rng) for name in CONVEYOR_OBJECTS]
        groups = {name: [event for run in runs for truth, event in run if truth == name] for name in CONDITIONS}
        for name, events in (groups | {"first part": [run[0][1] for run in runs]}).items():
            rates = [100 * np.mean([bool(event.anomalous) for event in events])]
            rates.append(100 * np.mean([event.label is None for event in events]))
            rows.append((gallery_source, name, len(events), *rates))
    print_rounded_table(
        "A conveyor of ETH-80 objects", ("gallery from", "parts", "count", "% anomalous", "% unknown"), rows
    )


def measure_cost():
    inspector = create_inspector()
    images = list_part_images(DATA_DIRECTORY / "defects" / PARTS[0])
    start_time = time.perf_counter()
    model = inspector.fit_class_model([str(image.path) for image in images[:GALLERY_SIZE]], "full_image")
    fit_s, crops = time.perf_counter() - start_time, [read_crop(image.path, inspector) for image in images]
    durations_ms = []
    for index in range(COST_REPEATS):
        start_time = time.perf_counter()
        inspector.inspect_batch([crops[index % len(crops)]], [model])
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    row = (*np.percentile(durations_ms, [50, 99]), fit_s, len(model.serialize()) / 1e6)
    print_rounded_table("One core", ("ms for an object, p50", "p99", "s to build a class", "MB for a class"), [row])


CASES = {"parts": measure_parts, "patchcore": measure_patchcore, "conveyor": measure_conveyor, "cost": measure_cost}

if __name__ == "__main__":
    for case_name in sys.argv[1:] or CASES:
        CASES[case_name]()
