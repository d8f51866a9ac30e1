"""`find = "frame"`: the full frame is one object."""

from fewsight.config.schema import CameraSettings
from fewsight.core.detections import Detection
from fewsight.core.geometry import Size
from fewsight.detection.base import Detector
from fewsight.imaging.image import DecodedImage


class FullFrameDetector(Detector):
    crop_mode = "full_image"

    def get_decode_size(self, input_size: Size) -> tuple[Size, None]:
        return input_size, None

    def detect(self, image: DecodedImage, timestamp: float) -> list[Detection]:
        box = image.full_box
        return [Detection(box, box, is_static=True)]


def create_detector(camera: CameraSettings, *, is_still: bool) -> Detector:
    return FullFrameDetector()
