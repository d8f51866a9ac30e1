"""Boxes on a simulated belt, with a detector's faults, and the trackers run on them without a model."""

import itertools
from dataclasses import dataclass

import numpy as np

from fewsight.core.detections import Detection
from fewsight.core.prediction import ClassProbabilities
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.thumbnails import compute_thumbnail
from fewsight.tracking.box_tracker import BoxTracker
from fewsight.tracking.clock import StreamClock
from fewsight.tracking.identity_tracker import ClassifiedQuery, IdentityTracker
from fewsight.tracking.observations import EmbeddedCrop

WIDTH, HEIGHT = 640, 480
MIDDLE_LINE = {"middle": ((WIDTH / 2, 0), (WIDTH / 2, HEIGHT))}
LABEL = "part"

_BLACK_IMAGE = DecodedImage.from_bgr(np.zeros((HEIGHT, WIDTH, 3), np.uint8))
_PIXELS = np.full((16, 16, 3), 128, np.uint8)
_THUMBNAIL = compute_thumbnail(_PIXELS)
_EMBEDDING = np.ones(4, np.float32)
_PROBABILITIES = ClassProbabilities({LABEL: 0.9}, 0.1)
_MIN_VISIBLE_FRACTION = 0.15
_FAULT_DURATION_S = 0.3  # The longest. A fault lasts at least one frame.


def create_detection(box, *, is_low_score=False):
    return Detection(tuple(box), tuple(box), is_low_score=is_low_score)


def track_detections(frames, fps=25, *, lines=None, is_external=False, image=_BLACK_IMAGE, timestamps=None):
    """Return the track ids of each frame's objects, and all events. `frames` has a list of detections or boxes each.

    All objects look alike, so that only their boxes tell them apart.
    """
    clock, box_tracker, identity_tracker = StreamClock(), BoxTracker(), IdentityTracker()
    crops, track_ids, records = {}, [], []
    for index, frame in enumerate(frames):
        timing = clock.advance(index / fps if timestamps is None else timestamps[index])
        detections = [item if isinstance(item, Detection) else create_detection(item) for item in frame]
        observations = [
            tracklet.observe(_PIXELS, _THUMBNAIL, "box", timing.stream_time, is_triggered=False, use_gate=True)
            for tracklet in box_tracker.associate(detections, image, timing, is_external=is_external)
        ]
        crops |= {o.tracklet_id: EmbeddedCrop.create(o.crop, _EMBEDDING) for o in observations if o.is_new_crop}
        classified = {
            query.observation.tracklet_id: ClassifiedQuery(query, _PROBABILITIES, 0)
            for query in identity_tracker.select_queries(observations, crops)
        }
        objects, events = identity_tracker.update(
            observations,
            classified,
            box_tracker.active_ids,
            timing,
            lines=lines,
            frame_size=(image.width, image.height),
        )
        track_ids.append([tracked_object.track for tracked_object in objects])
        records += events
    return track_ids, [record.event for record in records + identity_tracker.end_tracks("stopped")]


@dataclass(frozen=True)
class BoxScene:
    """Objects that pass from left to right. A fault's rate is the fraction of an object's frames that have it.

    Attributes:
        size: The mean side of an object, in pixels.
        size_spread: The standard deviation of the logarithm of each side.
        gap: Between consecutive objects, in object sizes.
        lane_spread: The range of the objects' vertical positions, in pixels.
        speed: In pixels per second.
        stop_rate: The belt's stops per second. Each is abrupt, and lasts up to 3 s.
        jitter: The standard deviation of each edge of a box, in object sizes.
        false_rate: False boxes of one frame, per second.
    """

    fps: float = 25
    count: int = 20
    size: float = 90
    size_spread: float = 0.25
    gap: float = 1.0
    lane_spread: float = 250
    speed: float = 300
    stop_rate: float = 0
    jitter: float = 0.02
    miss_rate: float = 0
    low_score_rate: float = 0
    split_rate: float = 0
    merge_rate: float = 0
    false_rate: float = 0

    def generate_frames(self, seed):
        """Return the detections of each frame, from an empty belt to an empty belt."""
        rng = np.random.default_rng(seed)
        sizes = self.size * np.exp(rng.normal(0, self.size_spread, (self.count, 2)).clip(-0.6, 0.6))
        x0 = -np.cumsum(sizes[:, 0] + self.gap * self.size) - rng.uniform(0, self.speed / self.fps)
        y0 = (HEIGHT - sizes[:, 1] + self.lane_spread * rng.uniform(-1, 1, self.count)) / 2
        boxes = np.column_stack([x0, y0, x0 + sizes[:, 0], y0 + sizes[:, 1]])
        faults = [self._generate_faults(rng) for _ in boxes]
        frames, stopped_frame_count = [[]], 0
        while boxes[-1, 0] < WIDTH:
            if stopped_frame_count == 0 and rng.random() < self.stop_rate / self.fps:
                stopped_frame_count = round(rng.uniform(0.3, 3) * self.fps)
            if stopped_frame_count:
                stopped_frame_count -= 1
            else:
                boxes[:, ::2] += self.speed / self.fps
            frames.append(self._detect_objects(rng, boxes, faults))
        return frames + [[]] * round(2 * self.fps + 4)

    def _generate_faults(self, rng):
        """Yield an object's fault, or None, for each frame. A frame without one follows each fault."""
        rates = {"miss": self.miss_rate, "low": self.low_score_rate, "split": self.split_rate, "merge": self.merge_rate}
        max_length = max(1, int(_FAULT_DURATION_S * self.fps))
        while True:
            for fault, rate in rates.items():
                if rng.random() < rate / ((1 + max_length) / 2):
                    yield from itertools.repeat(fault, rng.integers(1, max_length + 1))
                    break
            yield None

    def _detect_objects(self, rng, boxes, faults):
        found = []  # Boxes, and whether their score is low.
        visible_widths = np.minimum(boxes[:, 2], WIDTH) - np.maximum(boxes[:, 0], 0)
        for index in np.flatnonzero(visible_widths > _MIN_VISIBLE_FRACTION * (boxes[:, 2] - boxes[:, 0])):
            fault, box = next(faults[index]), boxes[index] + rng.normal(0, self.jitter * self.size, 4)
            x0, y0, x1, y1 = box
            if fault == "split":
                middle = (x0 + x1) / 2
                found += [((x0, y0, middle - 2, y1), False), ((middle + 2, y0, x1, y1), False)]
            elif fault == "merge" and found:
                other, _ = found.pop()
                found.append(((*np.minimum(box, other)[:2], *np.maximum(box, other)[2:]), False))
            elif fault != "miss":
                found.append((box, fault == "low"))
        if rng.random() < self.false_rate / self.fps:
            corner = rng.uniform(0, (WIDTH - self.size, HEIGHT - self.size))
            found.append(((*corner, *(corner + self.size * rng.uniform(0.3, 1, 2))), False))
        clipped = [(np.clip(box, 0, (WIDTH, HEIGHT) * 2).tolist(), is_low) for box, is_low in found]
        detections = [
            create_detection(b, is_low_score=low) for b, low in clipped if b[2] > b[0] + 1 and b[3] > b[1] + 1
        ]
        return [detections[index] for index in rng.permutation(len(detections))]


_FAULTS = {"miss_rate": 0.1, "low_score_rate": 0.15, "split_rate": 0.05, "false_rate": 0.5, "jitter": 0.03}
BOX_SCENES = {
    "abrupt stops": BoxScene(stop_rate=0.4),
    "touching": BoxScene(gap=0, lane_spread=0),
    "identical and close, with stops": BoxScene(gap=0.1, lane_spread=0, size_spread=0, stop_rate=0.3),
    "1.6 widths a frame, with stops": BoxScene(size=50, speed=2000, gap=4, stop_rate=1),
    "3.6 fps": BoxScene(fps=3.6, speed=400, gap=1.3),
    "1 fps": BoxScene(fps=1, speed=120, gap=2, stop_rate=0.05),
    "missed": BoxScene(miss_rate=0.25),
    "split": BoxScene(split_rate=0.15),
    "merged": BoxScene(gap=0.1, lane_spread=20, merge_rate=0.08),
    "mixed faults, with stops": BoxScene(stop_rate=0.3, **_FAULTS),
    "mixed faults, with stops, 8 fps": BoxScene(fps=8, stop_rate=0.3, **_FAULTS),
    "mixed faults, with stops, 3.6 fps": BoxScene(fps=3.6, speed=250, gap=1.3, stop_rate=0.2, **_FAULTS),
}
