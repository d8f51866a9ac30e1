import numpy as np
import pytest

import fewsight

from .images import draw_image, draw_scene, write_gallery
from .python_api import describe_signatures
from .snapshot import assert_snapshot_holds
from .stored_data import EMBEDDER_PATH

PUBLIC_NAMES = {
    "BadFrame", "Camera", "FewsightError", "Preprocessing", "Recognizer", "Strangers", "Subscriber", "Verifier",
    "nearest_neighbours", "oslo", "prototypes",
}  # fmt: skip


@pytest.fixture
def gallery_directory(tmp_path):
    return write_gallery(tmp_path / "gallery")


def recognize_frames(recognizer, image, frame_count=25):
    events = []
    for _ in range(frame_count):
        recognizer.recognize(image)
        events += recognizer.events
    return events


def assert_is_red_prediction(prediction):
    assert (prediction.label, prediction.nearest, prediction.unknown, prediction.ambiguous) == (
        "red",
        "red",
        False,
        False,
    )
    assert prediction.unknown_score < 0.5 < prediction.confidence
    assert (prediction.candidates[0].label, prediction.candidates[0].probability) == ("red", prediction.confidence)


def test_package_on_import_exports_released_names():
    assert set(fewsight.__all__) >= PUBLIC_NAMES
    assert {getattr(fewsight, name).__name__ for name in PUBLIC_NAMES} == PUBLIC_NAMES


def test_package_every_documented_callable_keeps_its_signature():
    assert_snapshot_holds("python_fewsight", describe_signatures("fewsight"))


def test_export_package_every_documented_callable_keeps_its_signature():
    pytest.importorskip("torch")
    assert_snapshot_holds("python_fewsight_export", describe_signatures("fewsight_export"))


def test_recognizer_with_region_returns_released_object_attributes(gallery_directory, tmp_path):
    config_path = tmp_path / "config.toml"
    config_path.write_text('[cameras.shelf]\nexpect = ["blue"]\nregions.slot.box = [10, 20, 90, 100]\n')
    recognizer = fewsight.Recognizer(gallery_directory, EMBEDDER_PATH, config=config_path, camera="shelf")
    (tracked_object,) = recognizer.recognize(draw_scene([("red", (10, 20, 90, 100))]))
    assert_is_red_prediction(tracked_object)
    assert tuple(tracked_object.box) == (10, 20, 90, 100)
    assert (tracked_object.track, tracked_object.region, tracked_object.found_as) == (1, "slot", None)
    assert tracked_object.unexpected is True


def test_recognizer_over_stream_returns_released_event_attributes(gallery_directory, tmp_path):
    recognizer = fewsight.Recognizer(gallery_directory, EMBEDDER_PATH, state=tmp_path / "state")
    (appeared,) = recognize_frames(recognizer, draw_image("red"))
    assert (appeared.event, appeared.number, appeared.track, appeared.time) == ("appeared", 1, 1, 0)
    assert (appeared.label, appeared.region, appeared.unexpected) == ("red", None, False)
    assert tuple(appeared.box) == (0, 0, 160, 120)
    assert_is_red_prediction(appeared.verdict)

    (gallery_directory / "red").rename(tmp_path / "red")
    recognizer.reload_gallery()
    (changed,) = recognize_frames(recognizer, draw_image("red"))
    assert (changed.event, changed.previous, changed.label) == ("changed", "red", None)

    (left,) = recognizer.finish()
    assert (left.event, left.reason, left.duration) == ("left", "stopped", pytest.approx(49 / 25))
    (group,) = fewsight.Strangers(gallery_directory, tmp_path / "state").groups()
    assert (group.id, group.sightings) == (left.group, 1)
    assert group.jpegs == [(tmp_path / "state" / "pictures" / left.picture).read_bytes()]

    recognizer.reset()
    assert recognizer.events == []


def test_recognize_still_with_boxes_returns_one_object_each(gallery_directory):
    labeled_boxes = [("red", (0, 0, 60, 60)), ("cyan", (80, 40, 150, 110))]
    recognizer = fewsight.Recognizer(gallery_directory, EMBEDDER_PATH)
    objects = recognizer.recognize_still(draw_scene(labeled_boxes), boxes=[box for _, box in labeled_boxes])
    assert [(tracked_object.label, tuple(tracked_object.box)) for tracked_object in objects] == [
        ("red", (0, 0, 60, 60)),
        (None, (80, 40, 150, 110)),
    ]


def test_recognizer_with_bad_input_raises_released_errors(gallery_directory, tmp_path):
    assert issubclass(fewsight.BadFrame, fewsight.FewsightError)
    with pytest.raises(fewsight.BadFrame):
        fewsight.Recognizer(gallery_directory, EMBEDDER_PATH).recognize(np.zeros((0, 0, 3), np.uint8))
    with pytest.raises(fewsight.FewsightError):
        fewsight.Recognizer(tmp_path / "missing", EMBEDDER_PATH)


@pytest.mark.parametrize("method", ["oslo", "prototypes", "nearest_neighbours"])
def test_few_shot_method_on_documented_example_returns_released_attributes(method):
    result = getattr(fewsight, method)([[0, 1, 0], [1, 0, 0]], ["pear", "apple"], [[1, 0.1, 0], [0, 0, 1]])
    assert (list(result.classes), result.labels[0]) == (["apple", "pear"], "apple")
    np.testing.assert_allclose(result.probabilities.sum(axis=1), [1, 1], atol=1e-5)
    assert result.outlier_scores[0] < result.outlier_scores[1]
    assert result.outlier_logits[0] < result.outlier_logits[1]
