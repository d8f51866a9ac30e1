import cv2
import numpy as np
import pytest

from fewsight.core.errors import FewsightError
from fewsight.evaluation.defect_report import create_defects_report
from fewsight.evaluation.defects import evaluate_defects, list_part_images
from fewsight.inspection.inspector import Inspector
from tests.helpers.parts import SCRATCH_BOX, SIZE, write_parts


def test_evaluate_defects_reports_aurocs_rates_and_heat_maps(embedder, tmp_path, rng):
    write_parts(tmp_path / "Good", 6, rng)
    write_parts(tmp_path / "defect", 3, rng, is_scratched=True)
    (tmp_path / "defect/empty.jpg").touch()
    (tmp_path / "masks").mkdir()
    mask = cv2.line(np.zeros((SIZE, SIZE), np.uint8), SCRATCH_BOX[:2], SCRATCH_BOX[2:], 1, 3)
    for name in ("0.png", "1_mask.png"):
        cv2.imwrite(tmp_path / "masks" / name, mask)
    images, inspector = list_part_images(tmp_path), Inspector(embedder)
    assert [image.mask_path and image.mask_path.name for image in images[6:]] == ["0.png", "1_mask.png", None]

    report = create_defects_report("<disc>", evaluate_defects(inspector, images, [3], 1, 0), 0.5, inspector)
    means = {key: value["mean"] for key, value in report.data["results"][0].items() if key != "shots"}
    assert means.pop("pixel_auroc") > 99
    assert means == {"image_auroc": 100, "good_flagged": 0, "defects_flagged": 100}
    html = report.to_html()
    assert html.count("<img") == 4
    assert "<disc>" not in html
    with pytest.raises(FewsightError, match="--shots must be from 1 to 5, got 6"):
        evaluate_defects(inspector, images, [6], 1, 0)


def test_list_part_images_without_defects_names_the_directory(tmp_path, rng):
    write_parts(tmp_path / "good", 1, rng)
    with pytest.raises(FewsightError, match="defect has no readable images"):
        list_part_images(tmp_path)
