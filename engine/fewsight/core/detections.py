"""What a detector returns."""

from typing import Literal, NamedTuple

from msgspec import Struct

from fewsight.core.geometry import Box, Polygon

# How a detector's crops contain an object. Gallery images are cropped to match: see `gallery.augmentation`.
CropMode = Literal["full_image", "box", "square"]


class DetectorLabel(NamedTuple):
    """A trained detector's own classification. It is reported, and never affects the prediction."""

    label: str
    probability: float


class Detection(Struct, frozen=True):
    """One object to classify.

    Attributes:
        box: The object's extent, which results report.
        crop_box: The part of the frame that is embedded. It may extend beyond the frame.
        is_static: Whether the box is fixed by the settings, as a region or the full frame is.
        region: The name of a configured region.
        mask: If set, only the pixels inside this polygon are embedded.
        is_segmented: Whether the box bounds a foreground blob, whose shape changes from frame to frame.
        found_as: The detector's own label, if it has one.
        score: The detector's confidence, from 0 to 1.
        is_low_score: Whether `score` is below the detector's threshold. It may continue a track, but never starts one.
    """

    box: Box
    crop_box: Box
    is_static: bool = False
    region: str | None = None
    mask: Polygon | None = None
    is_segmented: bool = False
    found_as: DetectorLabel | None = None
    score: float = 1.0
    is_low_score: bool = False
