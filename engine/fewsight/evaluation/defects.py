"""Evaluate inspection on images of one part: `good/`, `defect/`, and optionally `masks/`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from sklearn.metrics import roc_auc_score

from fewsight.core.anomaly import Inspection
from fewsight.core.errors import BadFrame, FewsightError
from fewsight.core.typing import UInt8Array
from fewsight.imaging.file_discovery import is_image_file, walk_files
from fewsight.imaging.io import read_image
from fewsight.inspection.class_model import ClassModel
from fewsight.inspection.inspector import MAX_IMAGES_PER_CLASS, Inspector
from fewsight.utils.progress import track_progress

_SUBDIRECTORIES = ("good", "defect", "masks")
_MASK_SUFFIX = "_mask"  # As in MVTec AD.
_LEVEL_COUNT = 256

log = logging.getLogger(__name__)


class PartImage(NamedTuple):
    path: Path
    is_defective: bool
    mask_path: Path | None = None


@dataclass
class DefectTrial:
    """The inspections of all images but the gallery's. `pixel_counts` is by ground truth and by heat map level."""

    gallery: Sequence[PartImage]
    inspections: dict[PartImage, Inspection] = field(default_factory=dict)
    pixel_counts: np.ndarray = field(default_factory=lambda: np.zeros((2, _LEVEL_COUNT), np.int64))

    def compute_metrics(self, threshold: float) -> dict[str, float]:
        """Return percentages. Those that need masks or a calibrated threshold are absent without them."""
        is_defective = np.array([image.is_defective for image in self.inspections])
        metrics = {"image_auroc": roc_auc_score(is_defective, [result.score for result in self.inspections.values()])}
        if self.pixel_counts[1].any():
            truths, levels = np.indices(self.pixel_counts.shape).reshape(2, -1)
            metrics["pixel_auroc"] = roc_auc_score(truths, levels, sample_weight=self.pixel_counts.ravel())
        decisions = [result.is_anomalous(threshold) for result in self.inspections.values()]
        if None not in decisions:
            metrics["good_flagged"] = np.array(decisions)[~is_defective].mean()
            metrics["defects_flagged"] = np.array(decisions)[is_defective].mean()
        return {name: 100 * float(value) for name, value in metrics.items()}


def list_part_images(directory: Path) -> list[PartImage]:
    """Return the readable images. A defect's mask has its relative path, with any suffix, and may end in `_mask`."""
    if not directory.is_dir():
        raise FewsightError(f"{directory} is not a directory")
    subdirectories = {path.name.lower(): path for path in directory.iterdir() if path.is_dir()}
    good_paths, defect_paths, mask_paths = (_list_images(subdirectories.get(name)) for name in _SUBDIRECTORIES)
    masks = {key.removesuffix(_MASK_SUFFIX): path for path, key in mask_paths.items()}
    images = [PartImage(path, False) for path in good_paths]
    images += [PartImage(path, True, masks.get(key)) for path, key in defect_paths.items()]
    for name, paths in zip(_SUBDIRECTORIES, (good_paths, defect_paths), strict=False):
        if not paths:
            raise FewsightError(f"{directory / name} has no readable images; the layout is good/, defect/ and masks/")
    if masks and (unmasked := [image.path for image in images if image.is_defective and not image.mask_path]):
        log.warning("pixel AUROC omits %d defects that have no mask, such as %s", len(unmasked), unmasked[0])
    return images


def _list_images(directory: Path | None) -> dict[Path, str]:
    """Map each readable image to its relative path without the suffix."""
    keys = {}
    for path in map(Path, filter(is_image_file, walk_files(directory)) if directory else ()):
        try:
            read_image(path, (1, 1))
            keys[path] = str(path.relative_to(directory or "").with_suffix("")).lower()
        except BadFrame as error:
            log.warning("skipped %s: %s", path, error)
    return keys


def sample_gallery(images: Sequence[PartImage], shot_count: int, seed: int, trial_index: int) -> list[PartImage]:
    good_images = [image for image in images if not image.is_defective]
    if not 1 <= shot_count <= (max_count := min(len(good_images) - 1, MAX_IMAGES_PER_CLASS)):
        raise FewsightError(
            f"--shots must be from 1 to {max_count}, got {shot_count}: there are {len(good_images)} good images, one "
            f"must remain for the test, and inspection uses at most {MAX_IMAGES_PER_CLASS}"
        )
    indices = np.random.default_rng([seed, trial_index]).permutation(len(good_images))[:shot_count]
    return [good_images[index] for index in indices]


def evaluate_defects(
    inspector: Inspector, images: Sequence[PartImage], shot_counts: Sequence[int], trial_count: int, seed: int
) -> dict[int, list[DefectTrial]]:
    """Return the trials of each shot count. Each has a random gallery of good images, which are cropped whole."""
    trials_by_shot_count = {
        count: [DefectTrial(sample_gallery(images, count, seed, index)) for index in range(trial_count)]
        for count in shot_counts
    }
    trials = [trial for trials in trials_by_shot_count.values() for trial in trials]
    models = [_fit_model(inspector, trial) for trial in track_progress(trials, "Building patch banks")]
    has_masks = any(image.mask_path for image in images)
    for image in track_progress(images, "Inspecting"):
        features = [maps[0] for maps in inspector.extract_features([read_crop(image.path, inspector)])]
        mask = _read_mask(image, inspector) if has_masks else None
        for trial, model in zip(trials, models, strict=True):
            if image in trial.gallery:
                continue
            inspection = trial.inspections[image] = model.inspect(features)
            if mask is not None:
                cells = _LEVEL_COUNT * mask + cv2.resize(inspection.heat_map, inspector.input_size)
                trial.pixel_counts += np.bincount(cells.ravel(), minlength=2 * _LEVEL_COUNT).reshape(2, -1)
    return trials_by_shot_count


def read_crop(path: Path, inspector: Inspector) -> UInt8Array:
    return read_image(path, inspector.input_size).crop(inspector.input_size)


def _fit_model(inspector: Inspector, trial: DefectTrial) -> ClassModel:
    model = inspector.fit_class_model([str(image.path) for image in trial.gallery], "full_image")
    if model is None:
        raise FewsightError(f"{trial.gallery[0].path} can no longer be read")
    return model


def _read_mask(image: PartImage, inspector: Inspector) -> np.ndarray | None:
    """Return 1 for each defective pixel of the crop. A mask file may mark them with 1, 255 or a color."""
    if image.mask_path is None:
        return None if image.is_defective else np.zeros(inspector.input_size[::-1], np.int64)
    levels = read_image(image.mask_path).to_bgr().max(axis=2)
    coverage = cv2.resize(
        (levels > levels.max() / 2).astype(np.float32), inspector.input_size, None, 0, 0, cv2.INTER_AREA
    )
    return (coverage >= 0.5).astype(np.int64)
