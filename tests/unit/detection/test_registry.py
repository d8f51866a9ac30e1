import importlib
import sys

import pytest

from fewsight import FewsightError
from fewsight.detection import methods, registry
from tests.golden.images import draw_scene
from tests.helpers.color_model import create_color_recognizer

LEFT_HALF_MODULE = """
from fewsight.core.detections import Detection
from fewsight.detection.base import Detector

class LeftHalfDetector(Detector):
    crop_mode = "box"

    def get_decode_size(self, input_size):
        return input_size, None

    def detect(self, image, timestamp):
        box = (0, 0, image.width // 2, image.height)
        return [Detection(box, box)]

def create_detector(camera, *, is_still):
    return LeftHalfDetector()
"""


@pytest.fixture
def left_half_method(tmp_path):
    """Add a module to the package `detection.methods`."""
    (tmp_path / "left_half.py").write_text(LEFT_HALF_MODULE)
    methods.__path__.append(str(tmp_path))
    importlib.reload(registry)
    yield "left_half"
    methods.__path__.remove(str(tmp_path))
    sys.modules.pop(f"{methods.__name__}.left_half", None)
    importlib.reload(registry)


def test_registry_new_method_module_is_found(color_gallery, left_half_method):
    scene = draw_scene([("green", (0, 0, 80, 120)), ("red", (80, 0, 160, 120))])
    (tracked_object,) = create_color_recognizer(color_gallery, find=left_half_method).recognize(scene)
    assert (tracked_object.box, tracked_object.label) == ((0, 0, 80, 120), "green")


def test_registry_unknown_default_method_raises_with_valid_names(color_gallery):
    with pytest.raises(FewsightError, match=r"find is 'left_half'; use frame, motion, .*or the path"):
        create_color_recognizer(color_gallery, find="left_half")


def test_registry_unknown_camera_method_raises_with_config_key(color_gallery, tmp_path):
    (tmp_path / "config.toml").write_text('[cameras.a]\nfind = "moton"')
    with pytest.raises(FewsightError, match=r"cameras\.a\.find is 'moton'; use frame, motion, "):
        create_color_recognizer(color_gallery, config=tmp_path / "config.toml")
