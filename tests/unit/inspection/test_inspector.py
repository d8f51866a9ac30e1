import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from fewsight.inspection import inspector as inspector_module
from fewsight.inspection.patch_bank import MAX_PATCH_COUNT
from tests.helpers.parts import SCRATCH_BOX, SIZE, render_part, write_parts

CONDITIONS = {
    "unchanged": {},
    "rotated": {"angle": 37},
    "dark": {"gain": 0.75},
    "other floor": {"floor": (170, 190, 160), "angle": 200},
}


@pytest.fixture(scope="module")
def class_model(inspector, tmp_path_factory):
    paths = write_parts(tmp_path_factory.mktemp("gallery") / "disc", 8, np.random.default_rng(0))
    return inspector.load_class_models({"disc": paths}, "full_image")["disc"]


def inspect_part(inspector, class_model, bgr):
    return inspector.inspect_batch([cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)], [class_model])[0]


@pytest.mark.parametrize("condition", CONDITIONS)
def test_inspect_under_any_condition_flags_only_scratches(inspector, class_model, rng, condition):
    parts = [render_part(rng, is_scratched=index == 0, **CONDITIONS[condition]) for index in range(4)]
    scratched, *good = (inspect_part(inspector, class_model, part) for part in parts)
    assert scratched.is_anomalous()
    assert sum(inspection.is_anomalous() for inspection in good) <= 1  # The threshold allows some false alarms.


def test_inspect_scratch_is_located_by_box_and_heat_map(inspector, class_model, rng):
    inspection = inspect_part(inspector, class_model, render_part(rng, is_scratched=True))
    assert SIZE * np.array(inspection.relative_box) == pytest.approx(SCRATCH_BOX, abs=24)
    y, x = (np.add(np.unravel_index(inspection.heat_map.argmax(), inspection.heat_map.shape), 0.5)) * SIZE / 36
    assert SCRATCH_BOX[0] - 8 < x < SCRATCH_BOX[2] + 8
    assert SCRATCH_BOX[1] - 8 < y < SCRATCH_BOX[3] + 8
    assert inspection.is_anomalous(threshold=inspection.score + 1e-6) is False


def test_class_model_is_bounded_and_survives_serialization(inspector, class_model, rng):
    assert [len(bank.patches) for bank in class_model.banks] == [MAX_PATCH_COUNT] * 2
    restored, part = type(class_model).deserialize(class_model.serialize()), render_part(rng)
    assert inspect_part(inspector, restored, part).score == inspect_part(inspector, class_model, part).score


def test_load_class_models_follows_the_gallery_and_reports_too_few_images(
    inspector, tmp_path, rng, monkeypatch, caplog
):
    monkeypatch.setattr(inspector_module, "_MAX_VIEWS_PER_IMAGE", 4)
    first, second, third = write_parts(tmp_path / "disc", 3, rng)
    shutil.copyfile(first, copy := str(tmp_path / "disc/copy.png"))
    Path(broken := str(tmp_path / "disc/broken.png")).write_bytes(b"not an image")
    models = inspector.load_class_models({"disc": [first, copy, broken], "_unknown": [third]}, "square")
    assert {label: model.image_count for label, model in models.items()} == {"disc": 1}
    assert inspect_part(inspector, models["disc"], render_part(rng, is_scratched=True)).is_anomalous() is None
    assert "Damage is not flagged for: disc" in caplog.text

    monkeypatch.setattr(inspector_module, "MAX_IMAGES_PER_CLASS", 2)
    os.utime(first, (0, 0))
    fitted = inspector.load_class_models({"disc": [first, second, third]}, "square")["disc"]
    assert fitted.image_count == 2
    monkeypatch.setattr(inspector, "fit_class_model", None)  # The newest two images are now in the cache.
    assert inspector.load_class_models({"disc": [third, second]}, "square")["disc"].serialize() == fitted.serialize()


def test_fit_class_model_of_blank_images_gives_finite_scores(inspector, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(inspector_module, "_MAX_VIEWS_PER_IMAGE", 4)
    cv2.imwrite(path := str(tmp_path / "black.png"), np.zeros((3, 500, 3), np.uint8))
    class_model = inspector.fit_class_model([path], "box")
    scores = [inspect_part(inspector, class_model, p).score for p in (0 * render_part(rng), render_part(rng))]
    assert 0 <= scores[0] < scores[1] <= 1


def test_inspect_in_box_mode_accepts_tight_and_loose_boxes(inspector, tmp_path, rng):
    class_model = inspector.fit_class_model(write_parts(tmp_path / "disc", 4, rng), "box")
    for margin in (0, 39):
        parts = [render_part(rng, is_scratched=index == 0) for index in range(4)]
        crops = [cv2.resize(part[margin : SIZE - margin, margin : SIZE - margin], (SIZE, SIZE)) for part in parts]
        scratched, *good = (inspect_part(inspector, class_model, crop) for crop in crops)
        assert scratched.is_anomalous()
        assert sum(inspection.is_anomalous() for inspection in good) <= 1
