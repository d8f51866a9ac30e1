"""Class-agnostic detection metrics at an IoU of 0.5, as COCO defines them."""

from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

MATCH_IOU = 0.5
_RECALL_LEVELS = np.linspace(0, 1, 101)


class DetectionScores(NamedTuple):
    """In percent. Recall and precision count only the detections at or above the detector's threshold."""

    ap50: float
    recall: float
    precision: float


def match_boxes(boxes, true_boxes):
    """Return the index of the true box that each of `boxes`, in order of priority, matches, or -1."""
    matches = np.full(len(boxes), -1)
    if len(boxes) and len(true_boxes):
        rectangles = [np.hstack([b[:, :2], b[:, 2:] - b[:, :2]]) for b in map(np.float64, (boxes, true_boxes))]
        ious = coco_mask.iou(*rectangles, [False] * len(true_boxes))
        for index, row in enumerate(ious):
            if row.max() >= MATCH_IOU:
                matches[index] = row.argmax()
                ious[:, matches[index]] = 0
    return matches


def score_detector(detector, samples):
    """Run `detector` on (DecodedImage, true boxes) pairs."""
    records, true_count = [], 0
    for image, true_boxes in samples:
        detections = detector.detect(image, 0)
        matches = match_boxes([detection.box for detection in detections], true_boxes)
        records += [(d.score, not d.is_low_score, match >= 0) for d, match in zip(detections, matches, strict=True)]
        true_count += len(true_boxes)
    _, is_reported, is_correct = np.reshape(sorted(records, key=lambda record: -record[0]), (-1, 3)).T
    correct_counts = is_correct.cumsum()
    precisions = np.append(correct_counts / np.arange(1, len(records) + 1), 0)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    ap50 = envelope[np.searchsorted(correct_counts / true_count, _RECALL_LEVELS)].mean()
    correct_count = is_reported @ is_correct
    return DetectionScores(
        100 * ap50, 100 * correct_count / true_count, 100 * correct_count / max(is_reported.sum(), 1)
    )
