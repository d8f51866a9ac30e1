"""A synthetic conveyor: masked ETH-80 objects over a textured background, with shadows, noise and JPEG artifacts."""

import shutil
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from tests.helpers.datasets import DATA_DIRECTORY, list_split_classes

WIDTH, HEIGHT, FPS = 640, 480, 25
SPRITE_SIZE = 170
PIXELS_PER_FRAME = 16
KNOWN_CLASS_COUNT, CLASS_COUNT = 5, 10

_LEADING_EMPTY_FRAMES = 5
_GAP_FRAMES = 4  # Between objects, when one is in view at a time.
_TRAVERSAL_FRAMES = (WIDTH + SPRITE_SIZE) // PIXELS_PER_FRAME
_LANE_MARGIN = 20
_MIN_BOX_WIDTH = 4
_EXPOSURE_AMPLITUDE, _EXPOSURE_FRAMES_PER_RADIAN = 0.08, 40
_TEXTURE_SCALES, _TEXTURE_STD = (2, 8, 40), 7
_SHADOW_TRANSLATION = np.float32([[1, 0, 7], [0, 1, 9]])
_SHADOW_BLUR_SIGMA, _SHADOW_OPACITY = 3, 0.3
_NOISE_STD, _JPEG_QUALITY = 3, 85


class Sprite(NamedTuple):
    bgr: np.ndarray
    alpha: np.ndarray
    background_gain: np.ndarray  # Below 1 in the object's shadow.
    box: tuple  # Of the object, within the sprite.


class EventScore(NamedTuple):
    appeared_count: int
    left_count: int
    changed_count: int
    correct_count: int  # Objects with exactly one `left` event, which has the true label.


@dataclass(frozen=True)
class ConveyorScene:
    gallery_paths: dict  # Image paths by label.
    objects: list  # (label, image path) in order of appearance. An unknown object's label is None.
    y_offsets: np.ndarray
    background: np.ndarray
    interval_frames: int  # From one object to the next.

    @classmethod
    def generate(cls, seed, *, split="report", count=30, in_view=1, shots=5):
        """Sample a scene of `count` objects, half of them unknown, with `in_view` of them visible at a time."""
        rng = np.random.default_rng(seed)
        class_directories = rng.permutation(list_split_classes("eth", split))[:CLASS_COUNT]
        unused_paths = [list(rng.permutation(sorted(directory.iterdir()))) for directory in class_directories]
        gallery_paths = {
            class_directories[index].name: [unused_paths[index].pop() for _ in range(shots)]
            for index in range(KNOWN_CLASS_COUNT)
        }
        objects = [
            (class_directories[index].name if index < KNOWN_CLASS_COUNT else None, unused_paths[index].pop())
            for index in rng.permutation(np.arange(count) % CLASS_COUNT)
        ]
        interval_frames = _TRAVERSAL_FRAMES + _GAP_FRAMES if in_view == 1 else WIDTH // in_view // PIXELS_PER_FRAME
        y_offsets = rng.integers(_LANE_MARGIN, HEIGHT - SPRITE_SIZE - _LANE_MARGIN, count)
        return cls(gallery_paths, objects, y_offsets, generate_background(rng), interval_frames)

    def write_gallery(self, directory):
        for label, paths in self.gallery_paths.items():
            (directory / label).mkdir(parents=True)
            for path in paths:
                shutil.copyfile(path, directory / label / path.name)
        return directory

    def get_midpoint_time(self, object_index):
        """Return the time in seconds at which an object is at the center of the frame."""
        entry_frame = _LEADING_EMPTY_FRAMES + object_index * self.interval_frames
        return (entry_frame + (WIDTH + SPRITE_SIZE) / 2 / PIXELS_PER_FRAME) / FPS

    def render_still_frame(self, object_count):
        """Return a JPEG of the first `object_count` objects side by side, with new noise."""
        placements = [
            (load_sprite(path), _LANE_MARGIN + index * (SPRITE_SIZE + _LANE_MARGIN), self.y_offsets[index])
            for index, (_, path) in enumerate(self.objects[:object_count])
        ]
        return render_frame(self.background, placements)

    def render_frames(self):
        """Yield JPEG frames until one second after the last object has left."""
        return (jpeg for jpeg, _ in self.render_annotated_frames())

    def render_annotated_frames(self, stride=1):
        """Yield every `stride`-th frame as a JPEG, with the true boxes of the objects in view."""
        sprites = [load_sprite(path) for _, path in self.objects]
        entry_frames = _LEADING_EMPTY_FRAMES + np.arange(len(sprites)) * self.interval_frames
        for frame_index in range(0, entry_frames[-1] + _TRAVERSAL_FRAMES + FPS, stride):
            x_offsets = (frame_index - entry_frames) * PIXELS_PER_FRAME - SPRITE_SIZE
            placements = zip(sprites, x_offsets, self.y_offsets, strict=True)
            visible_placements = [(sprite, x, y) for sprite, x, y in placements if -SPRITE_SIZE < x < WIDTH]
            exposure = 1 + _EXPOSURE_AMPLITUDE * np.sin(frame_index / _EXPOSURE_FRAMES_PER_RADIAN)
            boxes = [
                np.add(sprite.box, (x, y, x, y)).clip(0, (WIDTH, HEIGHT) * 2) for sprite, x, y in visible_placements
            ]
            visible_boxes = [box.tolist() for box in boxes if box[2] - box[0] >= _MIN_BOX_WIDTH]
            yield render_frame(self.background, visible_placements, exposure), visible_boxes


def generate_background(rng):
    texture = sum(
        cv2.resize(
            rng.normal(0, _TEXTURE_STD, (HEIGHT // scale, WIDTH // scale)),
            (WIDTH, HEIGHT),
            interpolation=cv2.INTER_CUBIC,
        )
        for scale in _TEXTURE_SCALES
    )
    brightness, tint = rng.uniform(70, 150), rng.uniform(-15, 15, 3)
    return (brightness + tint + texture[..., None]).clip(0, 255).astype(np.uint8)


def load_sprite(image_path):
    size = (SPRITE_SIZE, SPRITE_SIZE)
    mask_path = DATA_DIRECTORY / "eth-masks" / image_path.parent.name / f"{image_path.stem}.png"
    bgr = cv2.resize(cv2.imread(image_path), size, interpolation=cv2.INTER_AREA)
    mask = cv2.resize(cv2.imread(mask_path, cv2.IMREAD_GRAYSCALE), size, interpolation=cv2.INTER_AREA)
    alpha = mask.astype(np.float32) / mask.max()
    shadow = cv2.GaussianBlur(cv2.warpAffine(alpha, _SHADOW_TRANSLATION, size), (0, 0), _SHADOW_BLUR_SIGMA)
    x, y, width, height = cv2.boundingRect((alpha > 0.5).astype(np.uint8))
    return Sprite(bgr, alpha[..., None], 1 - _SHADOW_OPACITY * shadow[..., None], (x, y, x + width, y + height))


def render_frame(background, placements, exposure=1.0):
    """Return a JPEG of `background` with each (sprite, x, y) of `placements` composited on it."""
    image = background.copy()
    for sprite, x, y in placements:
        bgr, alpha, background_gain = (layer[:, max(-x, 0) : WIDTH - x] for layer in sprite[:3])
        patch = image[y : y + SPRITE_SIZE, max(x, 0) : x + SPRITE_SIZE]
        patch[:] = patch * background_gain * (1 - alpha) + bgr * alpha
    noise = cv2.randn(np.empty(image.shape, np.int16), (0, 0, 0), (_NOISE_STD,) * 3)
    noisy_image = cv2.addWeighted(image, exposure, noise, 1, 0, dtype=cv2.CV_8U)
    return cv2.imencode(".jpg", noisy_image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()


def collect_events(recognizer, images):
    """Run `images` through a `Recognizer` at its default frame rate, and return its events."""
    return collect_timed_events(recognizer, ((image, None, None) for image in images))


def collect_timed_events(recognizer, inputs):
    """Run each (image, timestamp, boxes) through a `Recognizer`. Return its events with the keys of wire messages."""
    events = []
    for image, timestamp, boxes in inputs:
        recognizer.recognize(image, timestamp, boxes=boxes)
        events += recognizer.events
    events += recognizer.finish()
    return [{key: getattr(event, key) for key in ("event", "time", "duration", "label")} for event in events]


def score_events(scene, events):
    """Compare event messages with the ground truth. A `left` event belongs to the object nearest in time."""
    left_events = [event for event in events if event["event"] == "left"]
    tolerance_s = scene.interval_frames / FPS / 2
    correct_count = 0
    for object_index, (true_label, _) in enumerate(scene.objects):
        midpoint_time = scene.get_midpoint_time(object_index)
        labels = [
            event["label"]
            for event in left_events
            if abs(event["time"] - event["duration"] / 2 - midpoint_time) < tolerance_s
        ]
        correct_count += labels == [true_label]
    counts = Counter(event["event"] for event in events)
    return EventScore(counts["appeared"], counts["left"], counts["changed"], correct_count)
