"""Encode an inspected crop with its heat map drawn on it."""

import cv2
import numpy as np
from msgspec.structs import replace

from fewsight.core.typing import UInt8Array
from fewsight.imaging.heat_maps import draw_heat_map
from fewsight.storage.snapshots import encode_snapshot_fast
from fewsight.tracking.observations import ObjectCrop


def encode_heat_map(crop: ObjectCrop, heat_map: UInt8Array) -> bytes:
    """Return a JPEG in the object's true aspect ratio."""
    bgr = draw_heat_map(np.asarray(cv2.cvtColor(crop.pixels, cv2.COLOR_RGB2BGR), np.uint8), heat_map)
    return encode_snapshot_fast(replace(crop, pixels=bgr[..., ::-1]))
