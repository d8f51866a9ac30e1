"""The data sets that train the calibrator."""

import xml.etree.ElementTree as ElementTree
import zipfile
from pathlib import Path

import cv2

import repository_path  # noqa: F401
from fewsight.utils.cache_paths import get_cache_directory
from tests.helpers.datasets import DATA_DIRECTORY

DATASET_NAMES = ("grocery", "caltech", "eth")  # Each has a `fit` and a `report` split.
MIN_CROP_SIZE = 48
# SigLIP 2 is slow on a CPU, so training and the catalogue benchmark use this many images of each class.
IMAGE_COUNTS = {"grocery": 20, "eth": 20, "caltech": 16, "fruits": 8, "products": 12, "shelves": 20, "omniglot": 16}


def list_images(class_directories, image_count):
    """Map each class to up to `image_count` of its images, evenly spaced by name."""
    paths_by_label = {}
    for directory in class_directories:
        paths = sorted(directory.iterdir())
        count = min(image_count, len(paths))
        paths_by_label[directory.name] = [str(paths[index * len(paths) // count]) for index in range(count)]
    return paths_by_label


def extract_shelf_crops(max_images_per_class=30):
    """Return a cached directory with the first annotated product of each shelf image. Not for evaluation."""
    output_directory = get_cache_directory("benchmarks/fit/shelves")
    if any(output_directory.iterdir()):
        return output_directory
    for annotation_path in sorted((DATA_DIRECTORY / "shelves/Annotations").iterdir()):
        product = ElementTree.parse(annotation_path).find("object")
        if product is None:
            continue
        class_directory = output_directory / product.findtext("name")
        class_directory.mkdir(exist_ok=True)
        x0, y0, x1, y1 = (int(float(product.findtext(f"bndbox/{key}"))) for key in ("xmin", "ymin", "xmax", "ymax"))
        if min(x1 - x0, y1 - y0) >= MIN_CROP_SIZE and len(list(class_directory.iterdir())) < max_images_per_class:
            image = cv2.imread(DATA_DIRECTORY / f"shelves/JPEGImages/{annotation_path.stem}.jpg")
            cv2.imwrite(class_directory / f"{annotation_path.stem}.png", image[max(y0, 0) : y1, max(x0, 0) : x1])
    return output_directory


def extract_omniglot_characters(stride=24):
    """Return a cached directory with every `stride`-th character of the background alphabets. Not for evaluation."""
    output_directory = get_cache_directory("benchmarks/fit/omniglot")
    if any(output_directory.iterdir()):
        return output_directory
    with zipfile.ZipFile(DATA_DIRECTORY / "omniglot/images_background.zip") as archive:
        image_paths = [Path(name) for name in sorted(archive.namelist()) if name.endswith(".png")]
        selected_characters = set(sorted({path.parent for path in image_paths})[::stride])
        for path in image_paths:
            if path.parent in selected_characters:
                class_directory = output_directory / "-".join(path.parent.parts[-2:])
                class_directory.mkdir(exist_ok=True)
                (class_directory / path.name).write_bytes(archive.read(path.as_posix()))
    return output_directory
