"""Select among boxes: non-maximum suppression, and a camera's `ignore` polygons."""

from collections.abc import Sequence

import cv2
import numpy as np

from fewsight.core.detections import Detection
from fewsight.core.geometry import Polygon

_MAX_NMS_CANDIDATES = 4096  # Bounds the quadratic cost for a model that fires everywhere.


def suppress_overlaps(boxes: np.ndarray, scores: np.ndarray, max_iou: float) -> np.ndarray:
    """Run class-agnostic greedy NMS, and return the kept indices by descending score.

    Args:
        boxes: x0, y0, x1, y1, shape (n, 4).
        scores: Above 0, shape (n,).
        max_iou: A box is suppressed if its IoU with a kept box is above this.
    """
    rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    kept = cv2.dnn.NMSBoxes(rectangles.tolist(), scores.tolist(), 0, max_iou, top_k=_MAX_NMS_CANDIDATES)
    return np.asarray(kept, np.intp)


def drop_ignored_detections(detections: Sequence[Detection], polygons: Sequence[Polygon]) -> list[Detection]:
    """Remove the detections whose center is in a polygon.

    Static boxes are kept. So are segmented ones, because their detector has masked the polygons' pixels.
    """
    contours = [np.array(polygon, np.float32) for polygon in polygons]

    def is_ignored(detection: Detection) -> bool:
        x0, y0, x1, y1 = detection.box
        center = (float(x0 + x1) / 2, float(y0 + y1) / 2)
        return any(cv2.pointPolygonTest(contour, center, measureDist=False) >= 0 for contour in contours)

    return [d for d in detections if d.is_static or d.is_segmented or not is_ignored(d)]
