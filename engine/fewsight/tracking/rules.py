"""Check objects against a camera's expected labels and size limits."""

import math
from collections.abc import Iterable
from typing import TypeVar

from msgspec.structs import replace

from fewsight.config.schema import CameraSettings
from fewsight.core.events import Event, TrackedObject, Violation
from fewsight.core.geometry import Box

Subject = TypeVar("Subject", TrackedObject, Event)


def apply_rules(subject: Subject, boxes: Iterable[tuple[CameraSettings, Box]]) -> Subject:
    """Return `subject` with `because` and `size` set. `boxes` has its box in each camera, and it must pass them all."""
    # The diagonal changes far less than the width and height when an object rotates.
    sizes = [(camera, math.dist(box[:2], box[2:])) for camera, box in boxes if camera.has_rules]
    for camera, size in sizes:
        if violation := _find_violation(camera, subject.label, size):
            return replace(subject, because=violation, size=size)
    return replace(subject, because=None, size=sizes[0][1] if sizes else None)


def _find_violation(camera: CameraSettings, label: str | None, size: float) -> Violation | None:
    if label is None:
        return "unknown"
    if camera.expect is not None and label not in camera.expect:
        return "other label"
    min_size, max_size = camera.size_limits.get(label, (0, math.inf))
    return "too small" if size < min_size else "too large" if size > max_size else None
