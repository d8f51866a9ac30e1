import math

import numpy as np
import pytest

import fewsight
from fewsight.config.runtime_config import RuntimeConfig
from fewsight.core.messages import serialize_event, serialize_object
from fewsight.demo.synthetic_images import render_object
from fewsight.gallery.editor import GalleryEditor
from fewsight.storage.state_directory import get_default_state_directory
from tests.golden.images import KNOWN_LABELS, draw_image, draw_scene, write_gallery, write_image
from tests.helpers.color_model import create_color_recognizer, create_color_settings

RED_IMAGE = draw_image("red")
RED_BOX = (10, 20, 90, 80)


@pytest.fixture
def color_recognizer(color_gallery):
    return create_color_recognizer(color_gallery)


def test_recognize_still_does_not_depend_on_stream(recognizer):
    images = {name: render_object(name, np.random.default_rng(3)) for name in ("gear", "bolt", "star", "pencil")}
    expected = recognizer.recognize_still(images["bolt"])
    for image in images.values():
        recognizer.recognize(image)
    assert recognizer.recognize_still(images["bolt"]) == expected


@pytest.mark.parametrize(
    "image",
    [None, np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8), np.zeros((0, 9, 3), np.uint8)],
    ids=["none", "float", "channels_first", "empty"],
)
def test_recognize_invalid_image_raises(color_recognizer, image):
    with pytest.raises(fewsight.BadFrame, match="expected an image"):
        color_recognizer.recognize(image)


@pytest.mark.parametrize(("ticks_per_second", "unit"), [(10**3, "milliseconds"), (10**9, "nanoseconds")])
def test_recognize_time_in_smaller_unit_raises_with_unit(color_recognizer, ticks_per_second, unit):
    unix_time = 1_800_000_000
    with pytest.raises(fewsight.BadFrame, match=f"time must be in seconds.*{unit}"):
        color_recognizer.recognize(RED_IMAGE, unix_time * ticks_per_second)
    assert color_recognizer.recognize(RED_IMAGE, unix_time)[0].label == "red"


@pytest.mark.parametrize("method", ["recognize", "recognize_still"])
@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        pytest.param(np.array([[0.05, 0.05, 0.95, 0.95]]), "must be in pixels", id="normalized"),
        pytest.param([[160, 10, 200, 50], [50, 10, 50, 50]], "no area inside the 160x120 frame", id="all_outside"),
    ],
)
def test_recognize_invalid_boxes_raise(color_recognizer, method, boxes, message):
    with pytest.raises(fewsight.BadFrame, match=message):
        getattr(color_recognizer, method)(RED_IMAGE, boxes=boxes)


@pytest.mark.parametrize("invalid_box", [(160, 10, 200, 50), (50, 10, 50, 50)], ids=["outside", "zero_width"])
def test_recognize_one_box_without_area_is_skipped_with_warning(color_recognizer, caplog, invalid_box):
    (tracked_object,) = color_recognizer.recognize(RED_IMAGE, boxes=[invalid_box, RED_BOX])
    assert (tracked_object.label, tracked_object.box) == ("red", RED_BOX)
    assert "skipped 1 of 2 boxes" in caplog.text


def test_recognize_after_invalid_frame_does_not_repeat_events(color_recognizer):
    color_recognizer.recognize(RED_IMAGE)
    assert [event.event for event in color_recognizer.events] == ["appeared"]
    with pytest.raises(fewsight.BadFrame):
        color_recognizer.recognize(None)
    assert color_recognizer.events == []


@pytest.mark.parametrize(
    ("rules", "color", "expected_violation"),
    [
        ('expect = ["red"]', "red", None),
        ('expect = ["red"]', "green", "other label"),
        ('expect = ["red"]', "cyan", "unknown"),
        ("size_limits.red = [90, 110]", "red", None),
        ("size_limits.red = [101, 200]", "red", "too small"),
        ("size_limits.red = [10, 99]", "red", "too large"),
    ],
)
def test_recognizer_with_rules_sets_because_and_size(color_gallery, tmp_path, rules, color, expected_violation):
    (tmp_path / "config.toml").write_text(f"[cameras.gate]\n{rules}")
    recognizer = create_color_recognizer(color_gallery, config=tmp_path / "config.toml")
    scene, events = draw_scene([(color, RED_BOX)]), []
    for _ in range(10):
        (tracked_object,) = recognizer.recognize(scene, boxes=[RED_BOX])
        events += recognizer.events
    appeared, left = events + recognizer.finish()
    expected = {"because": expected_violation, "unexpected": bool(expected_violation), "size": math.hypot(80, 60)}
    for subject in (tracked_object, appeared, left, *recognizer.recognize_still(scene, boxes=[RED_BOX])):
        assert {name: getattr(subject, name) for name in expected} == expected
    for message in (serialize_object(tracked_object), serialize_event(left)):
        assert expected.items() <= message.items()


def test_recognizer_without_rules_leaves_because_and_size_unset(color_recognizer):
    for subject in (*color_recognizer.recognize(draw_image("cyan")), *color_recognizer.finish()):
        assert (subject.because, subject.size, subject.unexpected) == (None, None, False)


def test_recognizer_with_state_applies_saved_settings(color_gallery, tmp_path):
    def recognize_red(**options):
        (tracked_object,) = create_color_recognizer(color_gallery, **options).recognize(RED_IMAGE)
        return tracked_object.label, tracked_object.because

    config = RuntimeConfig(create_color_settings(color_gallery, state=tmp_path))
    config.update_cameras(["gate"], {"expect": ["green"]})
    assert (recognize_red(), recognize_red(state=tmp_path)) == (("red", None), ("red", "other label"))
    config.update_cameras(["till"], {"expect": ["red"]})
    assert recognize_red(state=tmp_path, camera="gate") == ("red", "other label")
    assert recognize_red(state=tmp_path, camera="till") == ("red", None)
    config.set_miss_cost(1e9)
    assert recognize_red(state=tmp_path, camera="till") == (None, "unknown")


@pytest.fixture
def editable_gallery(tmp_path):
    return write_gallery(tmp_path / "gallery")


def test_recognize_stills_equals_recognize_still_for_arrays_and_paths(color_recognizer, tmp_path):
    images = [draw_image(label, variant) for variant in range(10) for label in ("red", "cyan", "green", "blue")]
    sources = [write_image(tmp_path / "first.png", images[0]), *images[1:]]
    assert color_recognizer.recognize_stills(iter(sources)) == list(map(color_recognizer.recognize_still, images))
    assert color_recognizer.recognize_stills([]) == []


def test_recognize_stills_together_keeps_order_of_images(color_recognizer):
    results = color_recognizer.recognize_stills(map(draw_image, ["red", "cyan", "green", "red"]), together=True)
    assert [objects[0].label for objects in results] == ["red", None, "green", "red"]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([RED_IMAGE, None], r"images\[1\]: expected an image"),
        ([RED_IMAGE, __file__], r"images\[1\]: "),
        ([RED_IMAGE, "missing.png"], r"images\[1\]: .*No such file"),
        (RED_IMAGE, r"pass \[image\]"),
        ("red.png", r"pass \[image\]"),
    ],
    ids=["none", "not_an_image", "missing_file", "single_array", "single_path"],
)
def test_image_list_with_invalid_entry_raises_with_index_and_adds_nothing(editable_gallery, images, message):
    recognizer = create_color_recognizer(editable_gallery)
    with pytest.raises(fewsight.BadFrame, match=message):
        recognizer.recognize_stills(images)
    with pytest.raises(fewsight.BadFrame, match=message):
        recognizer.add_images("new", images)
    assert not (editable_gallery / "new").exists()


def test_add_images_new_class_applies_at_once_and_persists(editable_gallery, tmp_path):
    recognizer, image = create_color_recognizer(editable_gallery), draw_image("cyan", 2)
    assert recognizer.recognize(image)[0].unknown
    paths = recognizer.add_images("cyan", [draw_image("cyan"), write_image(tmp_path / "a.png", draw_image("cyan", 4))])
    assert sorted(paths) == sorted((editable_gallery / "cyan").iterdir())
    assert recognizer.recognize(image)[0].label == "cyan"
    assert create_color_recognizer(editable_gallery).recognize_still(image)[0].label == "cyan"


@pytest.mark.parametrize(("label", "images"), [("../outside", [RED_IMAGE]), ("", [RED_IMAGE]), ("new", [])])
def test_add_images_invalid_label_or_no_image_raises(editable_gallery, label, images):
    with pytest.raises(fewsight.FewsightError):
        create_color_recognizer(editable_gallery).add_images(label, images)
    assert sorted(path.name for path in editable_gallery.parent.glob("**/*/")) == ["blue", "gallery", "green", "red"]


def test_remove_class_until_gallery_is_empty_applies_and_can_be_undone(editable_gallery):
    recognizer = create_color_recognizer(editable_gallery)
    for label in KNOWN_LABELS:
        recognizer.remove_class(label)
        assert recognizer.recognize_still(draw_image(label))[0].unknown
    with pytest.raises(fewsight.FewsightError, match="no class named red"):
        recognizer.remove_class("red")
    editor = GalleryEditor(editable_gallery, get_default_state_directory(editable_gallery))
    editor.undo(editor.list_removals()[-1].id)
    recognizer.reload_gallery()
    assert recognizer.recognize_still(RED_IMAGE)[0].label == "red"


def test_recognizer_with_empty_gallery_allowed_learns_first_class(tmp_path):
    recognizer = create_color_recognizer(tmp_path, allow_empty_gallery=True)
    assert recognizer.recognize_still(RED_IMAGE)[0].unknown
    recognizer.add_images("red", [draw_image("red", variant) for variant in range(3)])
    assert recognizer.recognize_still(RED_IMAGE)[0].label == "red"


def test_recognizer_class_with_metadata_returns_it_on_objects_and_events(editable_gallery):
    (editable_gallery / "red" / "metadata.toml").write_text('sku = "R-1"\nprice = 2.5')
    recognizer, expected = create_color_recognizer(editable_gallery), {"sku": "R-1", "price": 2.5}
    (tracked_object,) = recognizer.recognize(RED_IMAGE)
    messages = [serialize_object(tracked_object), *map(serialize_event, recognizer.events + recognizer.finish())]
    assert [message["metadata"] for message in messages] == [expected] * 3
    for together in (False, True):
        results = recognizer.recognize_stills(map(draw_image, ["red", "green", "cyan"]), together=together)
        assert [objects[0].metadata for objects in results] == [expected, None, None]


def test_recognizer_camera_with_miss_cost_overrides_global_value(color_gallery, tmp_path):
    (config := tmp_path / "config.toml").write_text("[cameras.strict]\nmiss_cost = 1e12\n[cameras.plain]")
    strict, plain = (create_color_recognizer(color_gallery, config=config, camera=name) for name in ("strict", "plain"))
    assert (strict.recognize(RED_IMAGE)[0].label, plain.recognize(RED_IMAGE)[0].label) == (None, "red")
    assert strict.recognize_stills([RED_IMAGE], together=True)[0][0].unknown


def test_recognize_still_with_motion_logs_one_hint(color_gallery, caplog):
    recognizer = create_color_recognizer(color_gallery, find="motion")
    assert [objects[0].label for objects in recognizer.recognize_stills([RED_IMAGE] * 3)] == ["red"] * 3
    assert caplog.text.count("--find objects") == 1
