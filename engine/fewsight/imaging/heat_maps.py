"""Draw an inspection's heat map over an image."""

import math

import cv2
import numpy as np

from fewsight.core.geometry import Box
from fewsight.core.typing import UInt8Array

# By a patch's score: clear while it is ordinary, yellow near the default threshold, and red above it.
_SCORES = (0.3, 0.5, 0.75)
_OPACITIES = (0, 0.45, 0.6)
_GREEN_LEVELS = (255, 220, 0)


def draw_heat_map(bgr: UInt8Array, heat_map: UInt8Array, box: Box | None = None) -> UInt8Array:
    """Blend `heat_map` into `bgr`, in place, and return `bgr`. The map covers `box`, or else the whole image."""
    x0, y0, x1, y1 = box or (0, 0, bgr.shape[1], bgr.shape[0])
    left, top = max(math.ceil(x0), 0), max(math.ceil(y0), 0)
    visible = bgr[top : max(int(y1), top), left : max(int(x1), left)]
    if not visible.size:
        return bgr
    scale_x, scale_y = (x1 - x0) / heat_map.shape[1], (y1 - y0) / heat_map.shape[0]
    transform = np.array([[scale_x, 0, x0 - left + (scale_x - 1) / 2], [0, scale_y, y0 - top + (scale_y - 1) / 2]])
    levels = cv2.warpAffine(heat_map, transform, visible.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
    scores, indices = np.linspace(0, 1, 256), np.asarray(levels, np.uint8)
    opacities = np.interp(scores, _SCORES, _OPACITIES).astype(np.float32)[indices]
    palette = np.column_stack([np.zeros(256), np.interp(scores, _SCORES, _GREEN_LEVELS), np.full(256, 255)])
    visible[:] = cv2.blendLinear(palette.astype(np.uint8)[indices], visible, opacities, 1 - opacities)
    return bgr
