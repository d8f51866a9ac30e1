"""`eval gallery` with several models, and with a target for an error rate."""

import json

import cv2
import numpy as np
import onnx
import pytest

from fewsight import FewsightError
from fewsight.classification.calibrator import CalibratorWeights
from fewsight.cli import app
from fewsight.demo.synthetic_images import render_object
from fewsight.evaluation.gallery_audit import audit_gallery
from fewsight.gallery.loader import Gallery

# A bare network that sees only an image's top left corner, which shows the background.
CORNER_NETWORK = """
    <ir_version: 8, opset_import: ["" : 17]>
    main (float[N,3,8,8] x) => (float[N,3] y) {
        corner = MaxPool <kernel_shape = [1, 1], strides = [8, 8]> (x)
        y = Flatten (corner)
    }
"""


@pytest.fixture(scope="module")
def six_class_gallery(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("gallery"), np.random.default_rng(0)
    for label in ("gear", "bolt", "chip", "die", "pencil", "star"):
        (directory / label).mkdir()
        for index in range(4):
            image = cv2.cvtColor(render_object(label, rng), cv2.COLOR_BGR2GRAY)  # Color alone separates these classes.
            cv2.imwrite(str(directory / label / f"{index}.jpg"), image)
    return directory


@pytest.fixture
def run_audit(six_class_gallery, capsys):
    def run(*options):
        app(["eval", "gallery", str(six_class_gallery), *map(str, options)], standalone_mode=False)
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in options else " ".join(output.split())

    return run


def test_eval_gallery_several_models_are_compared_at_one_missed_rate(run_audit, tmp_path):
    onnx.save(onnx.parser.parse_model(CORNER_NETWORK), path := tmp_path / "corner.onnx")
    options = ["--model", path, "--model", "default", "--mean", "0.5", "--std", "0.5", "--max-missed", "20%"]
    report = run_audit(*options, "--json", "--html", tmp_path / "report.html")
    corner, default = report["models"]
    assert (corner["model"], default["model"], report["figures"]) == (str(path), "default", corner["figures"])
    assert max(corner["figures"]["missed_strangers"], default["figures"]["missed_strangers"]) <= 20
    assert "gain" not in corner
    assert default["gain"]["mean"] > default["gain"]["interval"]
    assert "default is clearly better than" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("flag", "key"), [("--max-missed", "missed_strangers"), ("--max-false-unknown", "false_alarms")]
)
def test_eval_gallery_reported_miss_cost_reproduces_figures(run_audit, flag, key):
    (result,) = run_audit(flag, 20, "--json")["models"]
    assert result["meets_target"]
    assert 0 < result["figures"][key] <= 20
    assert f"--miss-cost {result['miss_cost']:g} so that at most 20% of" in run_audit(flag, 20)
    assert run_audit("--miss-cost", result["miss_cost"], "--json")["figures"] == result["figures"]


def test_eval_gallery_too_few_images_for_target_says_how_many(run_audit):
    assert "needs at least 999 held-out images" in run_audit("--max-missed", "0.1%")
    (result,) = run_audit("--max-missed", "0.1%", "--json")["models"]
    assert (result["meets_target"], result["miss_cost"]) == (False, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *((["--max-missed", rate], "expects a percentage") for rate in ("0", "100%", "nan", "two", "")),
        (["--max-missed", 2, "--miss-cost", 3], "give one"),
        (["--max-missed", 2, "--max-false-unknown", 2], "give one"),
        (["--model", "large", "--model", "missing.onnx"], "no model at missing.onnx"),
        (["--model", "default", "--model", "fast", "--mean", 0, "--std", 1], "includes its preprocessing"),
    ],
)
def test_eval_gallery_invalid_options_are_rejected(run_audit, options, message):
    with pytest.raises(FewsightError, match=message):
        run_audit(*options)


@pytest.mark.parametrize(
    ("class_count", "image_count", "noise", "model_name", "is_recommended"),
    [
        pytest.param(6, 3, 5, "default", True, id="inaccurate"),
        pytest.param(6, 3, 5, "large", False, id="already large"),
        pytest.param(6, 3, 5, "mine.onnx", False, id="user's model"),
        pytest.param(4, 3, 5, "default", False, id="few classes"),
        pytest.param(6, 3, 0.2, "default", False, id="accurate"),
        pytest.param(10, 1, 0.2, "default", True, id="catalogue"),
        pytest.param(9, 1, 0.2, "default", False, id="small catalogue"),
    ],
)
def test_audit_gallery_recommends_large_only_on_evidence(
    rng, class_count, image_count, noise, model_name, is_recommended
):
    def sample_embeddings(row_count, spread):
        return (1 + rng.normal(size=256) + spread * rng.normal(size=(row_count, 256))).astype(np.float32)

    embeddings = {f"class {index}": sample_embeddings(image_count, noise) for index in range(class_count)}
    paths = {label: [f"{label}/{index}.jpg" for index in range(image_count)] for label in embeddings}
    gallery = Gallery(embeddings, sample_embeddings(24, 1), paths)
    for threshold in (0.5, 0.001):
        warnings = audit_gallery(gallery, CalibratorWeights.load(), threshold, model_name).warnings
        assert any(warning.kind == "larger model" for warning in warnings) == is_recommended


def test_eval_omniglot_large_is_rejected(tmp_path):
    with pytest.raises(FewsightError, match="measures a single network"):
        app(["eval", "omniglot", str(tmp_path), "--model", "large"], standalone_mode=False)
