"""Fine-tune a base detector on novel classes with FADI, and export it to ONNX."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import cv2

from fewsight.gallery.scanner import get_class_directory
from fewsight.imaging.io import write_image
from fewsight.utils.filesystem import check_writable
from fewsight_export.detection.class_association import AssociationOptions, ClassAssociation
from fewsight_export.detection.dataset import AnnotatedImage, count_boxes, open_dataset
from fewsight_export.detection.few_shot import FewShotTask, select_novel_classes
from fewsight_export.detection.onnx_export import export_detector
from fewsight_export.detection.serialization import load_base_detector
from fewsight_export.training.device import select_device

_FILE_DIGEST_LENGTH = 12  # Hex digits.

log = logging.getLogger("fewsight.training")


def train_fadi(
    dataset_path: str | Path,
    base_path: str | Path,
    output_path: str | Path,
    *,
    novel_classes: Sequence[str] = (),
    shot_count: int = 10,
    association_options: AssociationOptions | None = None,
    gallery_directory: str | Path | None = None,
    seed: int = 0,
) -> list[ClassAssociation]:
    """Run `fewsight train fadi`.

    Args:
        dataset_path: A directory or zip file with Pascal VOC or COCO annotations, or a COCO file.
        base_path: A base detector from `train_base_detector`.
        output_path: The ONNX file to write.
        novel_classes: If empty, all classes that the base detector was not trained on.
        shot_count: Support boxes per class.
        association_options: Overrides of the class association.
        gallery_directory: If set, the crops of the support boxes are added to this gallery.
        seed: Seeds the support set, augmentation and initialization.

    Returns:
        The base class that each novel class was associated with.

    Raises:
        FewsightError: An input is invalid, or `output_path` is not writable.
    """
    output_path, base_detector = Path(output_path), load_base_detector(base_path, select_device())
    check_writable(output_path)
    with open_dataset(dataset_path, base_detector.class_names) as images:
        novel_classes = select_novel_classes(base_detector.class_names, images, novel_classes)
        task = FewShotTask(base_detector, images, novel_classes, shot_count, seed)
        box_counts = count_boxes(task.support_images)
        associations = task.associate_classes(association_options or AssociationOptions())
        for novel_class, base_class, reason in associations:
            box_count = box_counts[novel_class]
            log.info(
                "%s (%d of %d shots) is paired with %s: %s", novel_class, box_count, shot_count, base_class, reason
            )
        detector = task.train_discrimination(task.train_association(associations))
        export_detector(detector, output_path, f"FADI, {task.shot_count} shots, seed {seed}")
        log.info("wrote %s, for --find", output_path)
        if gallery_directory:
            _add_crops_to_gallery(task.support_images, Path(gallery_directory).expanduser())
            log.info("added %d support crops to %s", box_counts.total(), gallery_directory)
    return associations


def _add_crops_to_gallery(images: Sequence[AnnotatedImage], gallery_directory: Path) -> None:
    """Write the crop of each box that is not ignored. Files are named by content hash, so this is idempotent."""
    gallery_directory.mkdir(parents=True, exist_ok=True)
    for image in images:
        decoded = image.decode()
        for class_name, box, is_ignored in image.objects:
            if is_ignored:
                continue
            x0, y0, x1, y1 = box
            crop = decoded.crop((max(1, round(x1 - x0)), max(1, round(y1 - y0))), box)
            digest = hashlib.sha256(crop.data).hexdigest()[:_FILE_DIGEST_LENGTH]
            path = get_class_directory(gallery_directory, class_name) / f"shot-{digest}.jpg"
            write_image(path, cv2.cvtColor(crop, cv2.COLOR_RGB2BGR).astype(crop.dtype))
