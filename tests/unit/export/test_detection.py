"""Detector training, few-shot fine-tuning, evaluation and export, on synthetic images."""

import filecmp
import json
import math
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fewsight
from fewsight.imaging.io import write_image
from fewsight.server.subprocess import start_daemon

torch = pytest.importorskip("torch")

import safetensors
from torchvision import ops

from fewsight.inference import runtime
from fewsight_export.detection.annotations import BoxAnnotation
from fewsight_export.detection.box_ops import BoxCoder, roi_align, roi_align_torchvision
from fewsight_export.detection.class_association import AssociationOptions, associate_classes
from fewsight_export.detection.dataset import AnnotatedImage, open_dataset, split_dataset
from fewsight_export.detection.evaluation import DetectionEvaluator
from fewsight_export.detection.faster_rcnn import DetectorConfig
from fewsight_export.detection.few_shot import FewShotTask
from fewsight_export.detection.losses import compute_margin_loss
from fewsight_export.detection.onnx_export import OUTPUT_NAMES
from fewsight_export.detection.serialization import get_base_checkpoint_path, load_base_detector
from fewsight_export.detection.train_base import train_base_detector
from fewsight_export.detection.transforms import BACKGROUND_LABEL, DetectionBatchLoader, encode_labels
from fewsight_export.detection.wordnet import load_wordnet
from fewsight_export.training.loop import TrainingBudget

CPU = torch.device("cpu")
IMAGE_SIZE = 96
INPUT_SIZE = (IMAGE_SIZE, IMAGE_SIZE)
BASE_STEP_COUNT = 220
# Each class is a disc with its own BGR color, which the detector learns quickly, and its own black pattern, because
# the embedding model barely separates discs by color. A pattern is a mask over disc coordinates in [-1, 1].
CLASS_STYLES = {
    "apple": ((30, 30, 220), lambda x, y: np.zeros_like(x, bool)),
    "lime": ((40, 200, 40), lambda x, y: np.sin(3 * np.pi * y) > 0),
    "plum": ((250, 130, 30), lambda x, y: abs(np.hypot(x, y) - 0.5) < 0.12),
    "SKU-7": ((20, 210, 230), lambda x, y: np.minimum(abs(x), abs(y)) < 0.15),
}
PATTERN_RADIUS = 0.7
CLASS_NAMES = list(CLASS_STYLES)
VOC_CLASSES = [
    *["aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"],
    *["horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"],
]
requires_wordnet = pytest.mark.skipif(not Path("/usr/share/wordnet").is_dir(), reason="needs Debian's wordnet-base")


def render_image(class_names, rng):
    """Return a BGR image with a disc for each of up to two `class_names`, and the discs' xyxy boxes."""
    image, boxes = rng.normal(110, 8, (IMAGE_SIZE, IMAGE_SIZE, 3)).astype(np.uint8), []
    rows, columns = np.indices(INPUT_SIZE) + 0.5
    for class_name, diagonal_position in zip(class_names, rng.permutation([25, 71]), strict=False):
        (center_x, center_y), radius = (diagonal_position + rng.integers(-4, 5, 2)).tolist(), int(rng.integers(16, 21))
        x, y = (columns - center_x) / radius, (rows - center_y) / radius
        color, pattern = CLASS_STYLES[class_name]
        image[np.hypot(x, y) <= 1] = color
        image[(np.hypot(x, y) <= PATTERN_RADIUS) & pattern(x, y)] = 0
        boxes.append([center_x - radius, center_y - radius, center_x + radius, center_y + radius])
    return image, boxes


def write_coco_dataset(directory, rng):
    coco = {"images": [], "annotations": [], "categories": [{"id": name, "name": name} for name in CLASS_NAMES]}
    for image_id in range(60):
        class_names = rng.choice(CLASS_NAMES, 1 + image_id % 2).tolist()
        image, boxes = render_image(class_names, rng)
        write_image(directory / f"{image_id}.png", image)
        coco["images"].append({"id": image_id, "file_name": f"{image_id}.png"})
        for name, (x0, y0, x1, y1) in zip(class_names, boxes, strict=True):
            coco["annotations"].append({"image_id": image_id, "category_id": name, "bbox": [x0, y0, x1 - x0, y1 - y0]})
    (directory / "boxes.json").write_text(json.dumps(coco))
    return directory


def create_loader(images, input_size):
    return DetectionBatchLoader(images, encode_labels(images, CLASS_NAMES), input_size, CPU)


def have_equal_parameters(first_layer, second_layer):
    return torch.equal(first_layer.weight, second_layer.weight) and torch.equal(first_layer.bias, second_layer.bias)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return write_coco_dataset(tmp_path_factory.mktemp("dataset"), np.random.default_rng(0))


@pytest.fixture(scope="module")
def images(dataset_directory):
    with open_dataset(dataset_directory) as annotated_images:
        yield annotated_images


@pytest.fixture(scope="module")
def base_path(dataset_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("base") / "base"
    ap50 = train_base_detector(
        dataset_directory, path, excluded_classes=["sku-7"], step_count=BASE_STEP_COUNT, input_size=INPUT_SIZE
    )
    assert ap50 > 70
    return path


@pytest.fixture(scope="module")
def base_detector(base_path):
    return load_base_detector(base_path, CPU)


@pytest.fixture(scope="module")
def task(base_detector, images):
    return FewShotTask(base_detector, images, ["SKU-7"], shot_count=2, seed=0)


def test_base_training_with_excluded_class_drops_its_images_and_the_test_split(base_detector, images):
    train_digests = set(base_detector.train_digests)
    train_classes = {name for image in images if image.digest in train_digests for name in image.class_names}
    _, test_images = split_dataset(images)
    assert base_detector.class_names == ["apple", "lime", "plum"]
    assert train_classes == set(base_detector.class_names)
    assert train_digests.isdisjoint(image.digest for image in test_images)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_base_training_on_gpu_with_same_seed_writes_identical_files(dataset_directory, tmp_path, caplog):
    for name in ("first", "second"):
        train_base_detector(dataset_directory, tmp_path / name, step_count=20, input_size=INPUT_SIZE)
    assert torch.cuda.get_device_name() in caplog.text
    assert filecmp.cmp(tmp_path / "first", tmp_path / "second", shallow=False)


def test_base_detector_file_has_the_keys_of_format_version_1(base_path):
    with safetensors.safe_open(base_path, "pt") as file:
        weight_keys, metadata = file.keys(), json.loads(file.metadata()["fewsight.base"])
    assert metadata.keys() == {"version", "classes", "trained_on", "backbone", "size", "anchor_sides"}
    assert metadata["version"] == 1
    assert {".".join(key.split(".")[:2]) for key in weight_keys} == {
        *["trunk.mean", "trunk.std", "trunk.backbone", "trunk.laterals", "trunk.narrowing", "trunk.rpn", "trunk.fc1"],
        *["head.fc2s", "head.classifiers", "head.regressor"],
    }


def test_base_checkpoint_path_for_fixed_inputs_matches_release_0_2_0():
    image = AnnotatedImage("0123", bytes, (9, 9), (BoxAnnotation("tea", (1.0, 2.0, 3.0, 4.0), False),))
    config = DetectorConfig("backbone", (64, 96), (8, 32))
    assert (
        get_base_checkpoint_path([image], config, TrainingBudget(600, 20), seed=3).name == "51a8228fccfbe698f539992f.pt"
    )


def test_fine_tuning_steps_change_only_their_trainable_layers(base_detector, base_path, task):
    base_head = base_detector.roi_head
    base_class_weights = base_head.classifiers[0].weight
    associated_head = task.train_association(task.associate_classes(AssociationOptions(visual_only=True)))
    fadi_head, tfa_head = task.train_discrimination(associated_head).roi_head, task.train_tfa(base_head).roi_head

    stored_weights = load_base_detector(base_path, CPU).state_dict()
    assert all(torch.equal(weight, stored_weights[key]) for key, weight in base_detector.state_dict().items())
    assert not have_equal_parameters(associated_head.fc2_layers[0], base_head.fc2_layers[0])
    assert torch.equal(associated_head.classifiers[0].weight, base_class_weights)
    assert have_equal_parameters(associated_head.box_regressor, base_head.box_regressor)
    assert have_equal_parameters(fadi_head.fc2_layers[0], base_head.fc2_layers[0])
    assert have_equal_parameters(fadi_head.fc2_layers[1], associated_head.fc2_layers[0])
    assert have_equal_parameters(tfa_head.fc2_layers[0], base_head.fc2_layers[0])
    assert [len(classifier.weight) for classifier in fadi_head.classifiers] == [3, 2]
    for head in (fadi_head, tfa_head):
        assert not torch.equal(head.classifiers[0].weight[:3], base_class_weights[:3])
        assert not have_equal_parameters(head.box_regressor, base_head.box_regressor)


@pytest.mark.parametrize("base_class", ["apple", "lime", "plum"])
def test_association_with_explicit_pair_classifies_novel_rois_as_the_base_class(task, base_class):
    novel_rois = task.samples.rois[task.samples.labels == task.class_names.index("SKU-7")]
    associations = task.associate_classes(AssociationOptions({"SKU-7": base_class}, visual_only=True))
    logits, _ = task.train_association(associations)(novel_rois)
    assert logits.argmax(1).mode().values == task.class_names.index(base_class)


@pytest.mark.parametrize(
    ("novel_probabilities", "expected_loss", "has_gradient"),
    [
        pytest.param((0.3, 0.6, 0.1), 0.766386, True, id="below_cap"),
        pytest.param((0.5, 0.4, 0.1), 1.134013, False, id="capped"),
    ],
)
def test_margin_loss_on_worked_example_matches_expected_value(novel_probabilities, expected_loss, has_gradient):
    probabilities = torch.tensor([(0.7, 0.2, 0.1), novel_probabilities, (0.1, 0.1, 0.8)], requires_grad=True)
    loss = compute_margin_loss(probabilities, torch.tensor([0, 1, BACKGROUND_LABEL]), base_class_count=1, shot_count=1)
    loss.backward()
    assert loss.item() == pytest.approx(expected_loss, abs=2e-6)
    assert probabilities.grad[1].any() == has_gradient


def test_margin_loss_at_ten_shots_has_a_lower_cap():
    probabilities, labels = torch.tensor([(0.5, 0.1, 0.4)]), torch.tensor([1])
    assert compute_margin_loss(probabilities, labels, base_class_count=1, shot_count=10) == 0.5


@requires_wordnet
def test_associate_classes_on_voc_splits_reproduces_14_of_15_published_pairs():
    published_splits = [
        "bird-dog bus-train cow-horse motorbike-bicycle sofa-chair",
        "aeroplane-boat bottle-car cow-sheep horse-dog sofa-chair",
        "boat-aeroplane cat-dog motorbike-bicycle sheep-cow sofa-chair",
    ]
    lemmas = {"diningtable": "dining_table", "pottedplant": "flowerpot", "tvmonitor": "tv", "bicycle": "bike"}
    options = AssociationOptions(synsets={name: f"{lemma}.n.01" for name, lemma in lemmas.items()})
    mismatches = []
    for split in published_splits:
        expected_pairs = dict(pair.split("-") for pair in split.split())
        base_classes = [name for name in VOC_CLASSES if name not in expected_pairs]
        associations = associate_classes(base_classes, list(expected_pairs), torch.zeros(5, 15), options)
        mismatches += [(novel, base) for novel, base, _ in associations if expected_pairs[novel] != base]
    assert mismatches == [("cow", "sheep")]


@requires_wordnet
def test_associate_classes_prefers_explicit_then_semantic_then_visual_pairs():
    base_classes, novel_classes = ["dog", "car", "chair", "apple"], ["SKU-1234", "cats", "bus"]
    visual_similarity = torch.tensor([[0.9, 0.8, 0.1, 0.7]] * 3)
    options = AssociationOptions({"bus": "chair"})
    associations = associate_classes(base_classes, novel_classes, visual_similarity, options)
    assert [association.base_class for association in associations] == ["car", "dog", "chair"]


@requires_wordnet
def test_get_noun_synset_with_bare_word_lists_its_senses():
    with pytest.raises(fewsight.FewsightError, match="03: baked goods"):
        load_wordnet().get_noun_synset("cake")


@given(st.integers(0, 999))
def test_roi_align_on_cpu_matches_torchvision(seed):
    torch.manual_seed(seed)
    feature_maps = torch.randn(2, 3, 5, 9)
    boxes = [(torch.rand(box_count, 2, 2) * torch.tensor([9, 5])).sort(1).values.flatten(1) for box_count in (6, 2)]
    assert torch.allclose(roi_align(feature_maps, boxes, 4), roi_align_torchvision(feature_maps, boxes, 4), atol=1e-4)


def test_box_coder_on_worked_example_encodes_and_decodes():
    coder = BoxCoder(center_weight=10, size_weight=5)
    reference_boxes, target_boxes = torch.tensor([[0.0, 0, 10, 20]]), torch.tensor([[-3.0, 0, 17, 10]])
    deltas = torch.tensor([[2, -2.5, 5 * math.log(2), 5 * math.log(0.5)]])
    torch.testing.assert_close(coder.encode(target_boxes, reference_boxes), deltas)
    torch.testing.assert_close(coder.decode(deltas, reference_boxes), target_boxes)
    assert coder.decode(torch.full((1, 4), 1e4), reference_boxes).isfinite().all()


def test_batch_loader_with_augmentation_keeps_boxes_on_their_objects(images):
    torch.manual_seed(0)
    unpatterned_images = [image for image in images if image.class_names == {"apple"}]
    indices = np.arange(40) % len(unpatterned_images)
    pixels, ground_truths = create_loader(unpatterned_images, (128, 96)).load_batch(indices, np.random.default_rng(1))
    saturation_masks = pixels.amax(1) - pixels.amin(1) > 0.3
    disc_fractions = [
        is_saturated[y0:y1, x0:x1].float().mean().item()
        for is_saturated, (boxes, _) in zip(saturation_masks, ground_truths, strict=True)
        for x0, y0, x1, y1 in boxes[((boxes > 0) & (boxes < IMAGE_SIZE)).all(1)].round().int().tolist()
    ]
    assert len(disc_fractions) >= 10
    assert disc_fractions == pytest.approx([math.pi / 4] * len(disc_fractions), abs=0.1)


@pytest.mark.parametrize(("score", "expected_ap50"), [(1, 100), (0, 0)])
def test_evaluator_on_ground_truth_boxes_gives_ap_by_score(base_detector, images, score, expected_ap50):
    evaluator = DetectionEvaluator(base_detector.extractor, images[:10], CLASS_NAMES)
    _, ground_truths = create_loader(images, INPUT_SIZE).load_batch(range(10))
    detections = [(boxes, score * torch.eye(len(CLASS_NAMES))[labels]) for boxes, labels in ground_truths]
    assert evaluator.evaluate_detections(detections).compute_mean(CLASS_NAMES) == pytest.approx(expected_ap50)


@pytest.mark.parametrize(
    ("class_names", "gain"),
    [
        pytest.param(["apple", "plum"], 1, id="two_objects"),
        pytest.param(["lime"], 1, id="one_object"),
        pytest.param([], 1, id="empty"),
        pytest.param([], 0, id="black"),
    ],
)
def test_onnx_detector_matches_pytorch_and_detects_each_object(base_detector, base_path, class_names, gain):
    session = runtime.create_session(str(base_path.with_name("base-finder.onnx")))
    image, _ = render_image(class_names, np.random.default_rng(1))
    batch = gain * cv2.cvtColor(image, cv2.COLOR_BGR2RGB)[None]
    boxes, probabilities = session.run(OUTPUT_NAMES, {"images": batch})
    expected_boxes, expected_probabilities = base_detector(torch.from_numpy(batch))
    assert np.allclose(boxes, expected_boxes.detach(), atol=0.01)
    assert np.allclose(probabilities, expected_probabilities.detach(), atol=0.01)
    assert np.sum(probabilities.sum(axis=1) > 0.5) == len(class_names)


def test_serve_with_fadi_detector_takes_labels_from_the_gallery(cli, dataset_directory, base_path, tmp_path):
    detector_path, gallery_directory = tmp_path / "detector.onnx", tmp_path / "gallery"
    options = "--base", base_path, "--novel", "SKU-7", "--shots", 5, "--by-looks", "--gallery", gallery_directory
    training_log = cli("train", "fadi", dataset_directory, *options, "-o", detector_path).stderr
    assert "SKU-7 (5 of 5 shots) is paired with" in training_log
    (gallery_directory / "plum").rename(gallery_directory / "_unknown")
    rng, scale = np.random.default_rng(1), 4.0
    image, true_boxes = render_image(["SKU-7", "plum"], rng)
    # Larger than the detector's input and not square, so that the boxes must be mapped back through the letterbox.
    frame = np.pad(cv2.resize(image, None, fx=scale, fy=scale), ((0, 0), (0, 30), (0, 0)), mode="edge")
    empty_frame, _ = render_image([], rng)
    with (
        start_daemon("--gallery", gallery_directory, "--find", detector_path) as daemon,
        fewsight.Subscriber(daemon.results_address, events=False, timeout=20) as results,
        fewsight.Camera("shelf", daemon.lossless_endpoint) as camera,
    ):
        for pixels in (frame, frame, empty_frame):
            camera.send(pixels)
        first_objects, second_objects, empty_frame_objects = (
            sorted(next(results)["objects"], key=lambda tracked: tracked["found_as"]["label"]) for _ in range(3)
        )
    labels = [(tracked["found_as"]["label"], tracked["label"]) for tracked in first_objects]
    assert labels == [("SKU-7", "SKU-7"), ("plum", None)]
    actual_boxes = torch.tensor([tracked["box"] for tracked in first_objects])
    assert ops.box_iou(actual_boxes, scale * torch.tensor(true_boxes)).diag().min() > 0.6
    assert [tracked["track"] for tracked in first_objects] == [tracked["track"] for tracked in second_objects]
    assert empty_frame_objects == []


def test_eval_detector_reports_ap50_above_50_for_every_method(cli, dataset_directory, base_path):
    options = "--base", base_path, "--shots", 3, "--draws", 1, "--by-looks", "--json"
    report = json.loads(cli("eval", "detector", dataset_directory, *options).stdout)
    methods = ["fadi", "tfa", "association_only", "no_margin_loss", "random_pairs", "gallery"]
    assert list(report) == ["shots", "draws", "test_photos", *methods]
    for method in methods:
        assert report[method].keys() == {"novel_ap50", "base_ap50", "novel_ap50_interval", "base_ap50_interval"}
        assert min(report[method]["novel_ap50"], report[method]["base_ap50"]) > 50, method


def test_model_loading_with_wrong_model_kind_raises_error(base_path, embedder, gallery):
    with pytest.raises(fewsight.FewsightError, match="is not a detector"):
        fewsight.Recognizer(gallery, find=embedder.path)
    with pytest.raises(fewsight.FewsightError, match="has model kind 'finder', and is not an embedding model"):
        fewsight.Recognizer(gallery, base_path.with_name("base-finder.onnx"))
    with pytest.raises(fewsight.FewsightError, match="is not a base detector"):
        load_base_detector(embedder.path, CPU)
