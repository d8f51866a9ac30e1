"""Scene generation, training and export of the class-agnostic detector."""

import itertools

import cv2
import numpy as np
import pytest

from fewsight.core.errors import FewsightError
from fewsight.detection.methods.objects import MODEL_PATH, select_model
from fewsight.detection.onnx import OnnxDetector
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.io import write_image

torch = pytest.importorskip("torch")

from fewsight_export.objects.asset_loading import load_base_assets, load_gallery_assets
from fewsight_export.objects.batches import generate_batches
from fewsight_export.objects.cutouts import extract_cutout
from fewsight_export.objects.loss import Targets, compute_loss, create_targets
from fewsight_export.objects.onnx_file import read_network
from fewsight_export.objects.optimizer import MuonWithAdam
from fewsight_export.objects.synthesis.assets import SceneAssets
from fewsight_export.objects.synthesis.scenes import Scene, SceneGenerator
from fewsight_export.objects.train import fine_tune_model
from fewsight_export.training.loop import TrainingBudget
from tests.helpers.detection_scores import match_boxes

SCENE_SIZE = (192, 128)
RED = (200, 30, 30)


def draw_discs(background, centers, radius=20):
    image = background.copy()
    for center in centers:
        cv2.circle(image, center, radius, RED, cv2.FILLED)
    return image


def create_plain_image(level, size=(100, 100)):
    return np.full((size[1], size[0], 3), level, np.uint8)


def create_scene(boxes):
    instance_map = np.zeros(SCENE_SIZE[::-1], np.uint8)
    for instance_id, (x0, y0, x1, y1) in enumerate(boxes, 1):
        instance_map[y0:y1, x0:x1] = instance_id
    return Scene(create_plain_image(0, SCENE_SIZE), np.float32(boxes).reshape(-1, 4), instance_map)


@pytest.mark.parametrize("has_images", [False, True])
def test_generate_scene_boxes_bound_instance_map(rng, has_images):
    photo, thin_cutout = rng.integers(0, 256, (16, 90, 3), np.uint8), np.full((40, 1, 4), 255, np.uint8)
    generator = SceneGenerator(SceneAssets([photo], [thin_cutout], [photo]) if has_images else SceneAssets(), seed=0)
    scenes = [generator.generate_scene(SCENE_SIZE) for _ in range(60)]
    for pixels, boxes, instance_map in scenes:
        assert (pixels.shape, pixels.dtype, instance_map.max()) == ((*SCENE_SIZE[::-1], 3), np.uint8, len(boxes))
        for instance_id, box in enumerate(boxes.tolist(), 1):
            x, y, width, height = cv2.boundingRect((instance_map == instance_id).view(np.uint8))
            assert box == [x, y, x + width, y + height]
    assert max(len(scene.boxes) for scene in scenes) > 10


def test_generate_scene_depends_only_on_seed():
    first, repeated, other = (SceneGenerator(SceneAssets(), seed).generate_scene(SCENE_SIZE) for seed in (1, 1, 2))
    assert np.array_equal(first.pixels, repeated.pixels)
    assert not np.array_equal(first.pixels, other.pixels)


def test_generate_batches_with_workers_yields_distinct_batches():
    batches = generate_batches(SceneAssets(), seed=0, device=torch.device("cpu"), worker_count=2)
    (first_images, targets), (second_images, _) = itertools.islice(batches, 2)
    assert not torch.equal(first_images, second_images)
    assert len(targets.boxes) == len(first_images)


def test_create_targets_thin_and_touching_objects_each_get_central_cell():
    boxes = [(10, 15, 90, 19), (100, 40, 140, 100), (140, 40, 180, 100)]
    targets = create_targets(create_scene(boxes))
    assert {tuple(box) for box in targets.boxes[targets.centrality > 0.99].tolist()} == set(boxes)
    assert targets.box_weights[-1].sum() == 0


@pytest.mark.parametrize("boxes", [[], [(20, 20, 80, 100)]], ids=["empty", "one object"])
def test_compute_loss_is_zero_only_for_exact_prediction(boxes):
    targets = Targets(*(tensor[None] for tensor in create_targets(create_scene(boxes))))
    logits = targets.centrality.logit(1e-6)
    assert compute_loss(targets.boxes, logits, targets) == pytest.approx(0, abs=1e-4)
    assert compute_loss(targets.boxes + 10, logits + 14, targets) > 0.1


def test_muon_with_adam_fits_convolution_and_keeps_filter_norms():
    torch.manual_seed(0)
    conv, inputs = torch.nn.Conv2d(4, 6, 3), torch.randn(8, 4, 6, 6)
    norms = conv.weight.detach().flatten(1).norm(dim=1)
    expected = torch.nn.functional.conv2d(inputs, conv.weight.detach().flip(1)) + 0.5
    groups = [{"params": [conv.weight], "use_muon": True}, {"params": [conv.bias], "use_muon": False}]
    optimizer = MuonWithAdam(group | {"lr": 0.03} for group in groups)
    for _ in range(120):
        optimizer.zero_grad()
        (loss := (conv(inputs) - expected).square().mean()).backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert loss < 0.01
    torch.testing.assert_close(conv.weight.detach().flatten(1).norm(dim=1), norms)


@pytest.mark.parametrize(("noise", "radius"), [(0, 30), (15, 30), (15, 50)], ids=["plain", "textured", "tight crop"])
def test_extract_cutout_returns_only_object(rng, noise, radius):
    background = rng.normal(150, noise, (100, 100, 3)).clip(0, 255).astype(np.uint8)
    cutout = extract_cutout(draw_discs(background, [(50, 50)], radius))
    assert cutout.shape[:2] == pytest.approx((2 * radius,) * 2, abs=5)
    assert (cutout[cutout[..., 3] > 127, :3] == RED).all()


def test_extract_cutout_uniform_image_returns_whole_image():
    assert np.array_equal(extract_cutout(create_plain_image(255)), np.full((100, 100, 4), 255))


def test_load_base_assets_drops_pictures_of_several_objects(tmp_path):
    write_image(tmp_path / "one.png", draw_discs(create_plain_image(255), [(50, 50)]))
    write_image(tmp_path / "two.png", draw_discs(create_plain_image(255), [(33, 50), (67, 50)]))
    assets = load_base_assets(tmp_path, tmp_path)
    assert (len(assets.photos), len(assets.cutouts)) == (2, 1)


def test_load_gallery_assets_uses_empty_class_and_skips_damaged_file(tmp_path, caplog):
    write_image(tmp_path / "disc/0.png", draw_discs(create_plain_image(255), [(50, 50)]))
    write_image(tmp_path / "_empty/0.png", create_plain_image(90, (960, 540)))
    (tmp_path / "disc/damaged.jpg").write_bytes(b"not an image")
    assets = load_gallery_assets(tmp_path, [])
    assert (len(assets.cutouts), [image.shape for image in assets.backgrounds]) == (1, [(270, 480, 3)])
    assert "damaged.jpg" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"), [([], "--empty PATH"), (["missing"], "no file or directory"), ([""], "no usable image")]
)
def test_load_gallery_assets_without_empty_scene_raises(gallery, tmp_path, names, message):
    with pytest.raises(FewsightError, match=message):
        load_gallery_assets(gallery, [tmp_path / name for name in names])


def test_fine_tune_model_writes_detector_close_to_builtin_one(tmp_path):
    belt = create_plain_image(90, (320, 240))
    write_image(tmp_path / "gallery/disc/0.png", draw_discs(create_plain_image(255), [(50, 50)]))
    write_image(tmp_path / "belt.png", belt)
    model_path = tmp_path / "site.onnx"
    fine_tune_model(tmp_path / "gallery", [tmp_path / "belt.png"], model_path, TrainingBudget(60, steps=2))

    image = DecodedImage.from_bgr(draw_discs(belt, [(60, 60), (200, 150)]))
    builtin_boxes, fine_tuned_boxes = (
        [detection.box for detection in detector.detect(image, 0) if not detection.is_low_score]
        for detector in (OnnxDetector(*select_model(is_still=False)), OnnxDetector(model_path))
    )
    assert sorted(match_boxes(fine_tuned_boxes, builtin_boxes)) == [0, 1]
    builtin, fine_tuned = read_network(MODEL_PATH), read_network(model_path)
    assert not torch.equal(builtin.head.weight, fine_tuned.head.weight)
    torch.testing.assert_close(builtin.stem.state_dict(), fine_tuned.stem.state_dict())
