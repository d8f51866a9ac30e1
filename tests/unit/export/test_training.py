"""Embedding training, with runs of a few seconds."""

import filecmp
import json
import signal
import subprocess
import zipfile
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fewsight
from fewsight.demo.synthetic_images import KNOWN_OBJECTS, UNKNOWN_OBJECTS, render_object
from fewsight.evaluation.samplers import sample_verification_pairs
from fewsight.imaging.io import write_image
from fewsight.server.subprocess import FEWSIGHT_COMMAND, start_daemon

torch = pytest.importorskip("torch")

from fewsight_export.training import fine_tuning
from fewsight_export.training.augmentation import DIHEDRAL_COUNT, apply_dihedral
from fewsight_export.training.config import create_default_config
from fewsight_export.training.dataset import get_image_indices, is_drawing_dataset, split_dataset
from fewsight_export.training.encoders import CompactEncoder, KochEncoder
from fewsight_export.training.fine_tuning import FineTunedEncoder, unfreeze_last_layers
from fewsight_export.training.loop import TrainingBudget, fit_model, get_checkpoint_path
from fewsight_export.training.losses import TripletObjective
from fewsight_export.training.train import train_embedding

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")


def draw_glyph(glyph_id, rng):
    """Draw two polylines that depend on `glyph_id`, with jittered vertices."""
    strokes = np.random.default_rng(glyph_id).uniform(12, 52, (2, 4, 2)) + rng.normal(0, 2.6, (2, 4, 2))
    return cv2.polylines(np.full((64, 64, 3), 255, np.uint8), strokes.astype(np.int32), False, (0, 0, 0), 2)


def write_glyph_dataset(directory, glyph_ids, images_per_class):
    rng = np.random.default_rng(0)
    for glyph_id in glyph_ids:
        for index in range(images_per_class):
            write_image(directory / f"glyph {glyph_id}/{index}.png", draw_glyph(glyph_id, rng))
    return directory


@pytest.fixture(scope="module")
def glyph_dataset(tmp_path_factory):
    return write_glyph_dataset(tmp_path_factory.mktemp("glyphs"), range(100), 8)


@pytest.fixture(scope="module", params=["triplet", "siamese"])
def training_run(request, glyph_dataset, tmp_path_factory):
    model_path = tmp_path_factory.mktemp("trained") / "model.onnx"
    return model_path, train_embedding(request.param, glyph_dataset, model_path, steps=60)


def test_train_embedding_on_glyphs_halves_error_rate(training_run):
    model_path, result = training_run
    assert 100 - result.accuracy < (100 - result.history[0].score) / 2
    assert result.history[-1].loss < result.history[1].loss
    assert "<svg" in model_path.with_name("model-curve.svg").read_text()


def test_trained_head_on_unseen_classes_separates_matching_pairs(training_run, rng):
    model_path, _ = training_run
    verifier = fewsight.Verifier(model_path)

    def verify_pairs(id_offset):
        pairs = ((draw_glyph(index, rng), draw_glyph(index + id_offset, rng)) for index in range(500, 540))
        return np.array([verifier.probability(*pair) for pair in pairs])

    assert np.mean(verify_pairs(id_offset=0) > 0.5) > 0.8
    assert np.mean(verify_pairs(id_offset=1) < 0.5) > 0.8


def test_serve_with_trained_model_classifies_unseen_classes(training_run, tmp_path, rng):
    model_path, _ = training_run
    glyph_ids = rng.permutation(np.tile(np.arange(500, 510), 6))
    with (
        start_daemon("--gallery", write_glyph_dataset(tmp_path, range(500, 505), 5), "--model", model_path) as daemon,
        fewsight.Subscriber(daemon.results_address, events=False, timeout=20) as results,
        fewsight.Camera("desk", daemon.lossless_endpoint) as camera,
    ):
        for glyph_id in glyph_ids:
            camera.send(draw_glyph(glyph_id, rng))
        labels = [next(results)["objects"][0]["label"] for _ in glyph_ids]
    expected_labels = [f"glyph {glyph_id}" if glyph_id < 505 else None for glyph_id in glyph_ids]
    assert np.mean(np.equal(labels, expected_labels)) > 0.8


def test_fine_tuning_without_improvement_logs_warning(tmp_path, rng, caplog, monkeypatch):
    load_backbone_spy = Mock(wraps=fine_tuning.load_backbone)
    monkeypatch.setattr(fine_tuning, "load_backbone", load_backbone_spy)
    for name in (*KNOWN_OBJECTS, *UNKNOWN_OBJECTS):
        for index in range(4):
            write_image(tmp_path / f"data/{name}/{index}.jpg", render_object(name, rng))
    result = train_embedding("triplet", tmp_path / "data", tmp_path / "model.onnx", steps=2, encoder="fast")
    assert result.baseline_accuracy == 100
    assert load_backbone_spy.call_count == 1
    assert "did not improve on the pretrained backbone" in caplog.text
    assert fewsight.Verifier(tmp_path / "model.onnx").embedder.embedding_dim == 128


def test_train_command_after_sigint_resumes_without_repeating_search(cli, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for path in write_glyph_dataset(tmp_path / "data", range(10), 3).rglob("*.png"):
            archive.write(path, path.relative_to(tmp_path))
    command = ["train", "triplet", tmp_path / "data.zip", "--steps", 80, "--search", 2, "-o", tmp_path / "model.onnx"]
    with subprocess.Popen([*FEWSIGHT_COMMAND, *map(str, command)], stderr=subprocess.PIPE, text=True) as process:
        assert any("trial 2 of 2" in line for line in process.stderr)
        assert any("loss" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert "run the same command to resume" in process.stderr.read()
    assert not (tmp_path / "model.onnx").exists()
    resumed_log = cli(*command).stderr
    assert "of an interrupted run" in resumed_log
    assert "trial 1" not in resumed_log
    assert (tmp_path / "model.onnx").exists()


def test_checkpoint_path_for_default_config_matches_release_0_2_0():
    preprocessing = fewsight.Preprocessing((0.5,), (0.25,), (32, 32))
    config = create_default_config(
        "triplet", None, is_drawings=True, pair_count=None, use_augmentation=True, preprocessing=preprocessing
    )
    checkpoint_path = get_checkpoint_path(b"digest", [[2, 3]], config, TrainingBudget(480, 60), 2, 0)
    assert checkpoint_path.name == "2fa9b1c6f3fb4708043842af.pt"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])
def test_fit_model_after_interrupt_matches_uninterrupted_run(tmp_path, device):
    checkpoint_path = tmp_path / "checkpoint.pt"

    def train_weights(interrupt_step=None):
        torch.manual_seed(0)
        model, steps = torch.nn.Linear(3, 1, device=device), iter(range(100))

        def compute_batch_loss(rng):
            if next(steps) == interrupt_step:
                signal.raise_signal(signal.SIGINT)
            return (model(torch.randn(4, 3, device=device)) - rng.random()).square().mean()

        optimizer = torch.optim.AdamW(model.parameters())
        fit_model(model, optimizer, compute_batch_loss, TrainingBudget(1, 30), seed=0, checkpoint=checkpoint_path)
        checkpoint_path.unlink()
        return model.weight

    with pytest.raises(KeyboardInterrupt):
        train_weights(interrupt_step=13)
    resumed_weights = train_weights()
    assert torch.equal(resumed_weights, train_weights())


@requires_gpu
@pytest.mark.parametrize(("method", "encoder"), [("triplet", "compact"), ("siamese", "koch")])
def test_train_embedding_on_gpu_with_same_seed_is_reproducible(glyph_dataset, tmp_path, caplog, method, encoder):
    model_paths = [tmp_path / "first.onnx", tmp_path / "second.onnx"]
    for model_path in model_paths:
        assert train_embedding(method, glyph_dataset, model_path, steps=40, encoder=encoder).history[-1].step == 40
    assert torch.cuda.get_device_name() in caplog.text
    assert filecmp.cmp(*model_paths, shallow=False)
    assert not torch.are_deterministic_algorithms_enabled()


def test_fit_model_without_improvement_stops_early_and_restores_best_weights():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    history = fit_model(
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        lambda _: -model.weight.sum(),
        TrainingBudget(1, 100),
        seed=0,
        validate=lambda: -abs(model.weight - 1).item(),
    )
    assert history[-1].progress < 1
    assert model.weight.item() == pytest.approx(1, abs=0.3)


def test_koch_encoder_parameter_count_matches_paper():
    encoder = KochEncoder().eval()
    assert encoder(torch.rand(1, 3, 105, 105)).shape == (1, 4096)
    assert sum(parameter.numel() for parameter in encoder.parameters()) == 38_947_648


def test_triplet_loss_beyond_margin_vanishes():
    labels = torch.tensor([0, 0, 1, 1])

    def compute_loss(class_angle):
        embeddings = torch.stack([(labels * class_angle).cos(), (labels * class_angle).sin()], 1)
        return TripletObjective(margin=0.2).compute_loss(embeddings, labels)

    assert compute_loss(0.05) > 2 > compute_loss(0.2) > 0.01 > compute_loss(1)


def test_salience_pooling_in_pytorch_matches_engine(embedder, rng):
    crops = cv2.resize(render_object("gear", rng), embedder.input_size)[None]
    encoder = FineTunedEncoder("default", None, trainable_fraction=0.5)
    features = encoder.extract_features(encoder.preprocess(torch.from_numpy(crops).permute(0, 3, 1, 2) / 255))
    expected = embedder.embed(crops)
    assert np.allclose(features.detach(), expected / np.linalg.norm(expected), atol=1e-4)


def test_unfreeze_last_layers_with_strided_depthwise_conv_preserves_outputs_and_keys():
    depthwise = torch.nn.Conv2d(4, 4, 3, stride=2, padding=2, dilation=2, groups=4)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.Sequential(depthwise))
    pixels = torch.rand(2, 3, 9, 9)
    expected_output, expected_keys = backbone(pixels), list(backbone.state_dict())
    unfreeze_last_layers(backbone, 1)
    assert torch.equal(backbone(pixels), expected_output)
    assert list(backbone.state_dict()) == expected_keys
    assert [parameter.requires_grad for parameter in backbone.parameters()] == [True, True, False, True]
    with torch.autocast("cpu", torch.bfloat16):
        assert backbone[1](torch.rand(1, 4, 9, 9, requires_grad=True)).dtype == torch.float32


def test_compact_encoder_preprocessing_is_invariant_to_polarity_and_translation(rng):
    pixels = torch.from_numpy(draw_glyph(3, rng)).permute(2, 0, 1)[None] / 255
    preprocess = CompactEncoder(is_drawings=True, base_channels=16).preprocess
    assert torch.allclose(preprocess(pixels), preprocess(1 - pixels.roll((3, -2), (2, 3))), atol=0.01)


def test_apply_dihedral_on_asymmetric_image_gives_distinct_results():
    pixels = torch.arange(4).view(1, 1, 2, 2)
    assert len({apply_dihedral(pixels, index).numpy().tobytes() for index in range(DIHEDRAL_COUNT)}) == DIHEDRAL_COUNT


def test_is_drawing_dataset_accepts_glyphs_and_rejects_color_and_gray_photos(rng):
    photos = np.stack([cv2.resize(render_object(name, rng), (64, 64)) for name in KNOWN_OBJECTS])
    assert is_drawing_dataset(np.stack([draw_glyph(glyph_id, rng) for glyph_id in range(5)]))
    assert not is_drawing_dataset(photos)
    assert not is_drawing_dataset(photos[..., [1, 1, 1]])


@given(st.lists(st.lists(st.integers(2, 6), min_size=2, max_size=5), min_size=2, max_size=14), st.integers(0, 99))
def test_split_dataset_for_any_groups_gives_disjoint_classes_and_valid_pairs(class_sizes_by_group, seed):
    class_ids, rng = iter(range(100)), np.random.default_rng(seed)
    groups = [[10 * next(class_ids) + np.arange(size) for size in sizes] for sizes in class_sizes_by_group]
    training_groups, validation_groups = split_dataset(groups, rng)
    assert not set(get_image_indices(training_groups) // 10) & set(get_image_indices(validation_groups) // 10)
    for split in (training_groups, validation_groups):
        left, right, is_same = sample_verification_pairs(rng, split, 50)
        assert np.array_equal(left // 10 == right // 10, is_same)
        assert is_same.mean() == 0.5
        assert not np.any(left == right)


@pytest.mark.parametrize(
    ("class_count", "output_name", "expected_message"),
    [
        pytest.param(0, "model.onnx", "no directory or zip archive", id="missing_dataset"),
        pytest.param(3, "model.onnx", "needs 4 classes", id="too_few_classes"),
        pytest.param(5, "data", "is a directory", id="output_is_directory"),
    ],
)
def test_train_embedding_with_invalid_input_raises_before_training(
    tmp_path, class_count, output_name, expected_message
):
    dataset_path = write_glyph_dataset(tmp_path / "data", range(class_count), 2)
    with pytest.raises(fewsight.FewsightError, match=expected_message):
        train_embedding("triplet", dataset_path, tmp_path / output_name)


def test_verify_command_with_default_model_ranks_matching_image_first(cli, gallery):
    gear_paths, bolt_path = sorted((gallery / "gear").iterdir()), min((gallery / "bolt").iterdir())
    output = cli("verify", gear_paths[0], bolt_path, gear_paths[1], "--json").stdout
    rows = [json.loads(line) for line in output.splitlines()]
    assert [row["path"] for row in rows] == [str(gear_paths[1]), str(bolt_path)]
    assert rows[0]["probability"] > 0.5 > rows[1]["probability"]


def test_eval_omniglot_pixel_baseline_matches_published_accuracy(cli, data, tmp_path):
    (tmp_path / "all_runs.zip").symlink_to(data / "omniglot/all_runs.zip")
    with zipfile.ZipFile(data / "omniglot/images_evaluation.zip") as archive:
        archive.extractall(
            tmp_path, [name for name in archive.namelist() if "/Angelic/" in name or "/Sylheti/" in name]
        )
    report = json.loads(cli("eval", "omniglot", tmp_path, "--model", "fast", "--json").stdout)
    accuracies = {row["test"]: row["accuracy"]["mean"] for row in report["one_shot"]}
    assert accuracies["Lake's 400 trials, by pixels"] == pytest.approx(21.7, abs=4)
    assert accuracies["4-way, across alphabets"] > accuracies["20-way, within alphabets"] > 20
