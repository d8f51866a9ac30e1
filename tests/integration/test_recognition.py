"""Labels of real objects under a change of hue, pose or scene, and with a gallery of one class."""

import cv2
import numpy as np
import pytest

import fewsight
from fewsight.imaging.io import write_image
from tests.helpers.eth_objects import composite_object, list_photos, move_to_other_scene, read_object, shift_hue

pytestmark = pytest.mark.usefixtures("data")

LABELS = ("apple1", "car1", "cow1", "cup1", "pear1")
SHOTS, QUERIES = slice(2, None, 8), slice(1, None, 4)  # 5 and 10 of an object's 41 photos.
BELT_LEVEL = 110


def create_recognizer(directory, images_by_label, **options):
    for label, images in images_by_label.items():
        for index, image in enumerate(images):
            write_image(directory / label / f"{index}.png", image)
    return fewsight.Recognizer(directory, device="cpu", **options)


def count_correct(recognizer, samples):
    return sum(recognizer.recognize_still(image)[0].label == label for label, image in samples)


def collect_left_labels(recognizer, frames, fps):
    events = []
    for index, frame in enumerate(frames):
        recognizer.recognize(frame, index / fps)
        events += recognizer.events
    return [event.label for event in events + recognizer.finish() if event.event == "left"]


@pytest.fixture(scope="module")
def eth_recognizer(data, tmp_path_factory):
    images = {label: list(map(cv2.imread, list_photos(label)[SHOTS])) for label in LABELS}
    return create_recognizer(tmp_path_factory.mktemp("eth"), images)


def test_still_in_other_hue_is_unknown_or_enrolled_variant(tmp_path):
    def list_samples(rows, degrees):
        labels = ("car1", "car2", "cup8")
        return {label: [shift_hue(path, degrees) for path in list_photos(label)[rows]] for label in labels}

    originals, variants = (
        [(label, image) for label, images in list_samples(QUERIES, degrees).items() for image in images]
        for degrees in (0, 120)
    )
    recognizer = create_recognizer(tmp_path, list_samples(SHOTS, 0))
    assert count_correct(recognizer, originals) >= 24
    assert count_correct(recognizer, variants) <= 6

    variant_shots = {f"{label}-variant": images for label, images in list_samples(slice(3, None, 8), 120).items()}
    recognizer = create_recognizer(tmp_path, variant_shots)
    samples = originals + [(f"{label}-variant", image) for label, image in variants]
    assert sum(recognizer.recognize_still(image)[0].label not in (label, None) for label, image in samples) <= 3


def test_still_rotated_is_as_accurate_as_upright(eth_recognizer):
    samples = [(label, cv2.imread(path)) for label in LABELS for path in list_photos(label)[QUERIES]]
    upright_count, *rotated_counts = (
        count_correct(eth_recognizer, [(label, np.rot90(image, turns).copy()) for label, image in samples])
        for turns in range(3)
    )
    assert upright_count >= 42
    assert min(rotated_counts) >= upright_count - 5


def test_still_on_other_floor_in_warm_light_is_recognized(eth_recognizer, rng):
    samples = [(label, move_to_other_scene(path, rng)) for label in LABELS for path in list_photos(label)[QUERIES]]
    assert count_correct(eth_recognizer, samples) >= 35


def test_one_class_gallery_rejects_other_produce(tmp_path, data):
    capture, frames = cv2.VideoCapture(data / "videos/produce-belt.gif"), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame)
    recognizer = create_recognizer(tmp_path, {"apple": [frames[10][132:208, 316:394]]}, find="motion")
    assert collect_left_labels(recognizer, frames, capture.get(cv2.CAP_PROP_FPS)) == ["apple", None, None, None]


def test_one_class_gallery_accepts_good_parts(tmp_path):
    side_views = [path for path in list_photos("car1") if int(path.stem.split("-")[1]) >= 66]
    parts = [composite_object(*read_object(path), BELT_LEVEL) for path in side_views]
    recognizer = create_recognizer(tmp_path, {"car": parts[::4][:5]}, find="motion")
    belt = np.pad(np.hstack(parts), ((0, 0), (520, 520), (0, 0)), constant_values=BELT_LEVEL)
    frames = (belt[:, offset : offset + 480] for offset in range(0, belt.shape[1] - 480, 24))
    labels = collect_left_labels(recognizer, frames, fps=25)
    assert len(labels) == len(parts)
    assert labels.count("car") >= len(parts) - 1
