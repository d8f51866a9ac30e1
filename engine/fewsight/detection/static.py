"""Detectors whose boxes come from the sender or from the settings."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from fewsight.config.schema import Region
from fewsight.core.detections import Detection
from fewsight.core.errors import BadFrame
from fewsight.core.geometry import Box, Size, check_box_units
from fewsight.detection.base import Detector
from fewsight.imaging.image import DecodedImage


class ExternalBoxDetector(Detector):
    """The sender's own detections for one frame. A box with no area inside the frame is skipped."""

    crop_mode = "box"

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes = boxes

    def get_decode_size(self, input_size: Size) -> tuple[Size, Sequence[Box]]:
        return input_size, self._boxes

    def detect(self, image: DecodedImage, timestamp: float) -> list[Detection]:
        check_box_units(self._boxes)
        detections = []
        for box in self._boxes:
            with suppress(BadFrame):
                clipped = image.clip(box)
                detections.append(Detection(clipped, clipped))
        if self._boxes and not detections:
            image.clip(self._boxes[0])  # Raises, because an empty result would mean an empty scene.
        return detections


class RegionDetector(Detector):
    """Named static boxes, such as the slots of a shelf."""

    crop_mode = "box"

    def __init__(self, regions: Mapping[str, Region]) -> None:
        self._detections = [
            Detection(region.bounds, region.bounds, is_static=True, region=name, mask=region.mask)
            for name, region in regions.items()
        ]

    def get_decode_size(self, input_size: Size) -> tuple[Size, Sequence[Box]]:
        return input_size, [detection.box for detection in self._detections]

    def detect(self, image: DecodedImage, timestamp: float) -> list[Detection]:
        for detection in self._detections:
            _, _, x1, y1 = box = detection.box
            if x1 > image.width or y1 > image.height:  # It was drawn for another resolution.
                frame_size = f"{image.width}x{image.height}"
                raise BadFrame(f"the region {detection.region} {list(box)} does not fit in a {frame_size} frame")
        return self._detections
