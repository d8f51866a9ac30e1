"""Accuracy of `--find objects`, or of another detector. The results are in docs/objects.md.

python benchmarks/objects.py [--find FILE.onnx] [checkout] [categories] [validation] [fine_tuning]
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import cv2
import numpy as np

import fewsight
import repository_path  # noqa: F401
from fewsight.cli.output import print_table
from fewsight.detection.methods.objects import select_model
from fewsight.detection.onnx import OnnxDetector
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.io import read_image, write_image
from fewsight_export.detection.dataset import open_dataset
from fewsight_export.objects.cutouts import extract_cutout
from fewsight_export.objects.synthesis.assets import SceneAssets
from fewsight_export.objects.synthesis.scenes import SceneGenerator
from fewsight_export.objects.train import fine_tune_model
from fewsight_export.training.loop import TrainingBudget
from tests.helpers.datasets import DATA_DIRECTORY
from tests.helpers.detection_scores import match_boxes, score_detector

MIN_SCORE = 0.01  # AP integrates over all thresholds.
SCORE_COLUMNS = ("AP50", "recall", "precision")
VALIDATION_SCENE_COUNT, VALIDATION_SCENE_SIZE, VALIDATION_SEED = 200, (400, 320), 1
FINE_TUNING_BUDGET = TrainingBudget(seconds=60, steps=50)
ETH_DIRECTORY = DATA_DIRECTORY / "eth"
GALLERY_VIEW_INDEX, BACKDROP_ROW_COUNT = 20, 12


def load_detectors(find):
    """Return the detector for streams and for stills, or only one for a file."""
    if find != "objects":
        return {Path(find).name: OnnxDetector(find, min_score=MIN_SCORE)}
    return {
        f"objects, {name}": OnnxDetector(*select_model(is_still=is_still), min_score=MIN_SCORE)
        for name, is_still in (("stream", False), ("still", True))
    }


def load_checkout():
    """Return (image, boxes, category names) for each photo."""
    with open_dataset(DATA_DIRECTORY / "checkout") as images:
        return [
            (image.decode(), [item.box for item in image.objects], [item.class_name for item in image.objects])
            for image in images
        ]


def print_scores(title, detectors, samples):
    rows = [
        (name, *(f"{value:.1f}" for value in score_detector(detector, samples))) for name, detector in detectors.items()
    ]
    print_table(title, ("", *SCORE_COLUMNS), rows)


def measure_checkout(find):
    print_scores("checkout", load_detectors(find), [sample[:2] for sample in load_checkout()])


def measure_categories(find):
    """Print how many boxed products are found and put in their category, with `products` as the gallery.

    The gallery has half of the data set's products, and the boxes name only categories. So the nearest class counts,
    even if the object is reported as unknown.
    """
    recognizer = fewsight.Recognizer(DATA_DIRECTORY / "products", find=find)
    samples, rows = load_checkout(), []
    for name, uses_true_boxes in ((Path(find).name, False), ("true boxes", True)):
        counts = Counter()
        for image, true_boxes, categories in samples:
            objects = recognizer.recognize_still(image.to_bgr(), boxes=true_boxes if uses_true_boxes else None)
            counts["true"] += len(true_boxes)
            for item, match in zip(objects, match_boxes([item.box for item in objects], true_boxes), strict=True):
                counts["found"] += match >= 0
                counts["correct"] += match >= 0 and item.nearest.partition("-")[0] == categories[match]
        ratios = (("found", "true"), ("correct", "found"), ("correct", "true"))
        rows.append((name, *(f"{100 * counts[part] / max(counts[whole], 1):.1f}" for part, whole in ratios)))
    print_table("checkout, by category", ("boxes", "found", "correct, of those found", "end to end"), rows)


def read_rgb(path):
    return cv2.cvtColor(read_image(path).to_bgr(), cv2.COLOR_BGR2RGB)


def list_eth_samples():
    """Yield (path, mask, box) for a subset of the ETH-80 photos."""
    for path in sorted(ETH_DIRECTORY.glob("*/*"))[::13]:
        mask = cv2.imread(DATA_DIRECTORY / "eth-masks" / path.parent.name / f"{path.stem}.png", cv2.IMREAD_GRAYSCALE)
        x, y, width, height = cv2.boundingRect(mask)
        yield path, 255 * (mask > 0).astype(np.uint8), (x, y, x + width, y + height)


def generate_samples(assets):
    generator = SceneGenerator(assets, VALIDATION_SEED)
    scenes = [generator.generate_scene(VALIDATION_SCENE_SIZE) for _ in range(VALIDATION_SCENE_COUNT)]
    return [(DecodedImage.from_bgr(scene.pixels[..., ::-1]), scene.boxes) for scene in scenes]


def create_validation_sets():
    """Return the samples that the thresholds were chosen on. Training uses none of their images."""
    cutouts = [extract_cutout(read_rgb(path)) for path in sorted((DATA_DIRECTORY / "fruits").glob("*/*"))[::24]]
    photo_samples = []
    for path, mask, (x0, y0, x1, y1) in list_eth_samples():
        cutouts.append(np.dstack([read_rgb(path), mask])[y0:y1, x0:x1].copy())
        photo_samples.append((read_image(path), [(x0, y0, x1, y1)]))
    photos = [read_rgb(path) for path in sorted((DATA_DIRECTORY / "caltech").glob("*/*"))[::15]]
    return {
        "generated objects, with Caltech-101 photos as print": generate_samples(SceneAssets(photos)),
        "cutouts of ETH-80 and Fruits-360": generate_samples(SceneAssets(cutouts=cutouts, cutout_fraction=1)),
        "ETH-80 photos": photo_samples,
    }


def measure_validation(find):
    detectors = load_detectors(find)
    for title, samples in create_validation_sets().items():
        print_scores(title, detectors, samples)


def measure_fine_tuning(_):
    """Fine-tune on one photo of each ETH-80 object and a strip of their backdrop, and score other views."""
    with tempfile.TemporaryDirectory() as directory:
        gallery, model_path = Path(directory, "gallery"), Path(directory, "fine-tuned.onnx")
        gallery_paths = [sorted(path.iterdir())[GALLERY_VIEW_INDEX] for path in sorted(ETH_DIRECTORY.iterdir())]
        for path in gallery_paths:
            write_image(gallery / path.parent.name / "0.png", read_image(path).to_bgr())
        backdrop = read_image(gallery_paths[0]).to_bgr()[:BACKDROP_ROW_COUNT]
        write_image(gallery / "_empty/0.png", cv2.resize(backdrop, VALIDATION_SCENE_SIZE))
        fine_tune_model(gallery, [], model_path, FINE_TUNING_BUDGET)
        samples = [(read_image(path), [box]) for path, _, box in list_eth_samples() if path not in gallery_paths]
        print_scores("other ETH-80 views", load_detectors("objects") | load_detectors(model_path), samples)


CASES = {
    "checkout": measure_checkout,
    "categories": measure_categories,
    "validation": measure_validation,
    "fine_tuning": measure_fine_tuning,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--find", default="objects")
    parser.add_argument("cases", nargs="*", default=["checkout", "categories"], help=", ".join(CASES))
    arguments = parser.parse_args()
    for case in arguments.cases:
        CASES[case](arguments.find)
