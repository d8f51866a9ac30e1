"""Generated images and data sets. Each class is a color, which the stored embedding model separates widely."""

import json

import cv2
import numpy as np

KNOWN_LABELS = ("red", "green", "blue")
BGR_COLORS = {
    "red": (20, 20, 235),
    "green": (20, 235, 20),
    "blue": (235, 20, 20),
    "yellow": (20, 235, 235),
    "cyan": (235, 235, 20),
    "magenta": (235, 20, 235),
    "orange": (20, 128, 235),
    "purple": (235, 20, 128),
    "lime": (20, 235, 128),
    "pink": (128, 20, 235),
    "azure": (235, 128, 20),
    "mint": (128, 235, 20),
}
FRAME_SIZE = (160, 120)
BACKGROUND_LEVEL = 114


def draw_image(label, variant=0, size=FRAME_SIZE):
    """Return a BGR image of `size` (width, height) in the label's color, with a darker bar set by `variant`."""
    width, height = size
    image = np.full((height, width, 3), BGR_COLORS[label], np.uint8)
    image[height // 4 : height // 2, : width * (8 + variant % 24) // 32] //= 2
    return image


def draw_scene(labeled_boxes, size=FRAME_SIZE, variant=0):
    """Return a gray BGR image with one object for each (label, (x0, y0, x1, y1)) of `labeled_boxes`."""
    scene = np.full((size[1], size[0], 3), BACKGROUND_LEVEL, np.uint8)
    for label, (x0, y0, x1, y1) in labeled_boxes:
        scene[y0:y1, x0:x1] = draw_image(label, variant, (x1 - x0, y1 - y0))
    return scene


def encode_image(image, extension=".png"):
    return cv2.imencode(extension, image)[1].tobytes()


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(image, path.suffix))
    return path


def write_gallery(directory, labels=KNOWN_LABELS, image_count=3):
    for label in labels:
        for variant in range(image_count):
            write_image(directory / label / f"{variant}.png", draw_image(label, variant))
    return directory


def write_video(path, labels, frames_per_label=20):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 25, FRAME_SIZE)
    for label in labels:
        for _ in range(frames_per_label):
            writer.write(draw_image(label))
    writer.release()
    return path


def write_detection_dataset(directory, labels=KNOWN_LABELS, image_count=5):
    """Write a COCO data set with one box in each image. BMP files have the same digest with every encoder."""
    images, annotations = [], []
    for category_id, label in enumerate(labels):
        for variant in range(image_count):
            name, x0, y0 = f"{label}-{variant}.bmp", 8 + 10 * (variant % 5), 4 + 4 * (variant % 5)
            write_image(directory / name, draw_scene([(label, (x0, y0, x0 + 36, y0 + 36))], (96, 64), variant))
            annotations.append({"image_id": name, "category_id": category_id, "bbox": [x0, y0, 36, 36]})
            images.append({"id": name, "file_name": name})
    categories = [{"id": category_id, "name": label} for category_id, label in enumerate(labels)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "coco.json").write_text(json.dumps(document))
    return directory


def write_omniglot_dataset(directory):
    """Write the smallest data set in Omniglot's layout that `eval omniglot` accepts."""
    labels, runs_directory = list(BGR_COLORS), directory / "all_runs"
    write_gallery(directory / "images_evaluation" / "first", labels[:5], 20)
    write_gallery(directory / "images_evaluation" / "second", labels[5:10], 20)
    for run in ("run01", "run02"):
        write_gallery(runs_directory / run, image_count=2)
        lines = [f"{run}/{label}/0.png {run}/{label}/1.png" for label in KNOWN_LABELS]
        (runs_directory / run / "class_labels.txt").write_text("\n".join(lines))
    return directory
