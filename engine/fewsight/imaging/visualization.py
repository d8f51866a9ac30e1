"""Draw predictions and counting lines on images."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import cv2

from fewsight.core.geometry import Line
from fewsight.core.typing import UInt8Array

_Color = tuple[int, int, int]  # BGR.

_KNOWN_COLOR, _AMBIGUOUS_COLOR, _UNKNOWN_COLOR = (70, 150, 30), (0, 130, 210), (50, 50, 215)
_DETECTOR_LABEL_COLOR, _LINE_COLOR, _TEXT_COLOR = (70, 70, 70), (200, 110, 20), (255, 255, 255)
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_MIN_FONT_SCALE, _PIXELS_PER_FONT_SCALE, _THICKNESS_PER_FONT_SCALE = 0.45, 700, 1.6
_TEXT_PADDING_X, _TEXT_PADDING_Y = 5, 3
_ARROW_LENGTH_PER_FONT_SCALE, _ARROW_TIP_FRACTION = 45, 0.35


def draw_predictions(bgr: UInt8Array, objects: Iterable[Mapping[str, Any]]) -> UInt8Array:
    """Draw the box and label of each object of a result message on `bgr`, in place, and return `bgr`."""
    _, thickness = _compute_font_size(bgr)
    for prediction in objects:
        caption, color = _format_prediction(prediction)
        x0, y0, x1, y1 = map(round, prediction["box"])
        cv2.rectangle(bgr, (x0, y0), (x1 - 1, y1 - 1), color, thickness + 1)
        if "found_as" in prediction:
            _draw_caption(bgr, f"found as {prediction['found_as']['label']}", x0, y1 - 1, _DETECTOR_LABEL_COLOR)
        _draw_caption(bgr, caption, x0, y0, color)
    return bgr


def draw_counting_line(bgr: UInt8Array, line: Line, caption: str) -> None:
    """Draw `line` in place, with `caption` at its start and an arrow in its forward direction."""
    font_scale, thickness = _compute_font_size(bgr)
    (x0, y0), (x1, y1) = line
    scale = _ARROW_LENGTH_PER_FONT_SCALE * font_scale / math.dist(*line)
    center_x, center_y = round((x0 + x1) / 2), round((y0 + y1) / 2)
    tip = (center_x + round((y1 - y0) * scale), center_y + round((x0 - x1) * scale))
    cv2.line(bgr, (round(x0), round(y0)), (round(x1), round(y1)), _LINE_COLOR, thickness + 1, cv2.LINE_AA)
    cv2.arrowedLine(bgr, (center_x, center_y), tip, _LINE_COLOR, thickness + 1, cv2.LINE_AA, 0, _ARROW_TIP_FRACTION)
    _draw_caption(bgr, caption, round(x0), min(round(y0), len(bgr) - 1), _LINE_COLOR)


def _compute_font_size(bgr: UInt8Array) -> tuple[float, int]:
    """Return the font's scale and thickness."""
    font_scale = max(_MIN_FONT_SCALE, min(bgr.shape[:2]) / _PIXELS_PER_FONT_SCALE)
    return font_scale, max(1, round(font_scale * _THICKNESS_PER_FONT_SCALE))


def _draw_caption(bgr: UInt8Array, text: str, x: int, y: int, color: _Color) -> None:
    """Draw above (x, y), or below it at the top edge of the image."""
    font_scale, thickness = _compute_font_size(bgr)
    (text_width, text_height), baseline = cv2.getTextSize(text, _FONT, font_scale, thickness)
    width, height = text_width + 2 * _TEXT_PADDING_X, text_height + baseline + 2 * _TEXT_PADDING_Y
    left, top = max(0, min(x, bgr.shape[1] - width)), y - height if y >= height else y
    cv2.rectangle(bgr, (left, top), (left + width, top + height), color, cv2.FILLED)
    origin = (left + _TEXT_PADDING_X, top + text_height + _TEXT_PADDING_Y)
    cv2.putText(bgr, text, origin, _FONT, font_scale, _TEXT_COLOR, thickness, cv2.LINE_AA)


def _format_prediction(prediction: Mapping[str, Any]) -> tuple[str, _Color]:
    if prediction["unknown"]:
        return f"unknown {prediction['unknown_score']:.0%}", _UNKNOWN_COLOR
    if prediction.get("anomalous"):
        return f"{prediction['label']}: anomalous {prediction['anomaly_score']:.0%}", _UNKNOWN_COLOR
    if prediction["ambiguous"]:
        return f"{prediction['label']}? {prediction['confidence']:.0%}", _AMBIGUOUS_COLOR
    return f"{prediction['label']} {prediction['confidence']:.0%}", _KNOWN_COLOR
