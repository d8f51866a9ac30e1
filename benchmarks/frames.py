"""Frames, boxes and galleries for the speed benchmarks."""

import functools
import itertools
import shutil

import cv2
import numpy as np

import repository_path  # noqa: F401
from fewsight.utils.cache_paths import get_cache_directory
from tests.helpers.datasets import DATA_DIRECTORY

FRAME_SIZES = {"480p": (640, 480), "1080p": (1920, 1080)}
JPEG_QUALITY = 85
DISTINCT_FRAME_COUNT = 200  # More than a query window holds, so that windows fill up as they do in production.
RAW_FRAME_COUNT = 24

NOISE_STD = 3  # In gray levels.
STATIC_VIDEO_CLASSES = {"three bottles": 40, "left one gone": 260, "only the right one": 580}  # First frame indices.
STATIC_VIDEO_GALLERY_OFFSETS = (0, 4, 8)


def encode_frame(bgr):
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()


def create_grocery_gallery(class_count=5, shots=5):
    """Return a cached gallery of evenly spaced grocery classes."""
    gallery_directory = get_cache_directory(f"benchmarks/gallery-{class_count}x{shots}")
    class_directories = sorted((DATA_DIRECTORY / "grocery").iterdir())
    for class_directory in class_directories[:: max(1, len(class_directories) // class_count)][:class_count]:
        output_directory = gallery_directory / class_directory.name
        output_directory.mkdir(exist_ok=True)
        for path in sorted(class_directory.iterdir())[:shots]:
            if not (output_directory / path.name).exists():
                shutil.copyfile(path, output_directory / path.name)
    return gallery_directory


def load_distinct_images(size, count=DISTINCT_FRAME_COUNT):
    """Yield `count` different grocery images, resized to `size`, as BGR arrays."""
    paths = np.random.default_rng(0).permutation(sorted((DATA_DIRECTORY / "grocery").glob("*/*")))[:count]
    if len(paths) == 0:
        raise FileNotFoundError(f"{DATA_DIRECTORY / 'grocery'} has no images; set FEWSIGHT_DATA")
    return (cv2.resize(cv2.imread(path), size, interpolation=cv2.INTER_CUBIC) for path in paths)


@functools.cache
def encode_distinct_frames(size):
    return [encode_frame(image) for image in load_distinct_images(size)]


def encode_raw_frames(size, pixel_format):
    """Return distinct frames in the wire format `bgr`, `nv12` or `yuyv`, and the header fields that describe them."""
    width, height = size

    def convert_image(bgr):
        if pixel_format == "nv12":
            planes = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
            return planes[:height].tobytes() + planes[height:].reshape(2, -1).T.tobytes()
        return (cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_YUYV) if pixel_format == "yuyv" else bgr).tobytes()

    payloads = [convert_image(image) for image in load_distinct_images(size, RAW_FRAME_COUNT)]
    return payloads, {"format": pixel_format, "width": width, "height": height}


def encode_static_video():
    """Return bottles.mp4 as 1080p JPEGs with independent noise, its frame rate, and a gallery of three scenes."""
    gallery_directory = get_cache_directory("benchmarks/gallery-bottles")
    width, height = FRAME_SIZES["1080p"]
    capture = cv2.VideoCapture(DATA_DIRECTORY / "videos/bottles.mp4")
    payloads, noise = [], np.empty((height, width, 3), np.int16)
    cv2.setRNGSeed(0)
    while (image := capture.read()[1]) is not None:
        for label, first_index in STATIC_VIDEO_CLASSES.items():
            if len(payloads) - first_index in STATIC_VIDEO_GALLERY_OFFSETS:
                (gallery_directory / label).mkdir(exist_ok=True)
                cv2.imwrite(gallery_directory / label / f"{len(payloads)}.jpg", image)
        cv2.randn(noise, (0, 0, 0), (NOISE_STD,) * 3)
        upscaled_image = cv2.resize(image, (width, height), interpolation=cv2.INTER_CUBIC)
        payloads.append(encode_frame(cv2.add(upscaled_image, noise, dtype=cv2.CV_8U)))
    if not payloads:
        raise FileNotFoundError(f"cannot read {DATA_DIRECTORY / 'videos/bottles.mp4'}; set FEWSIGHT_DATA")
    return payloads, capture.get(cv2.CAP_PROP_FPS), gallery_directory


def create_box_grid(size, boxes_per_row):
    """Return a square grid of boxes that covers a frame of `size`."""
    box_width, box_height = size[0] // boxes_per_row, size[1] // boxes_per_row
    return [
        [column * box_width, row * box_height, (column + 1) * box_width, (row + 1) * box_height]
        for column, row in itertools.product(range(boxes_per_row), repeat=2)
    ]
