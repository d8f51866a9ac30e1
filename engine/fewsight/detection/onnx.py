"""The one loop of all ONNX detectors: resize, run, decode, threshold, NMS."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewsight.config.detector import NO_OVERRIDES, DetectorConfig
from fewsight.config.limits import MAX_BOXES
from fewsight.core.detections import Detection, DetectorLabel
from fewsight.core.errors import BadFrame, FewsightError
from fewsight.core.geometry import Size
from fewsight.core.typing import UInt8Array
from fewsight.detection.base import ModelDetector
from fewsight.detection.filtering import suppress_overlaps
from fewsight.detection.layouts import LAYOUTS, Candidates
from fewsight.detection.letterbox import letterbox, map_boxes_to_frame
from fewsight.detection.model_file import resolve_detector_file
from fewsight.imaging.image import DecodedImage
from fewsight.inference.backends import create_backend
from fewsight.inference.backends.base import ModelOutputs

_LOW_SCORE_THRESHOLD = 0.1  # ByteTrack's.
_MIN_BOX_SIDE = 1  # In the frame's pixels, after clipping.
_OBJECTS_PER_SIDE = 2.5  # Sets the decoded size, so that a typical object fills the embedder's input.


class OnnxDetector(ModelDetector):
    """Returns boxes by descending score. Those below the threshold have `is_low_score`.

    Args:
        path: An ONNX file in one of `LAYOUTS`.
        overrides: Settings that replace the file's and its layout's.
        device, threads: See `create_backend`.
        min_score: The lowest score to return. Defaults to 0.1, or to half of the threshold if that is lower.

    Attributes:
        config: The settings in effect.
    """

    crop_mode = "box"

    def __init__(
        self,
        path: str | Path,
        overrides: DetectorConfig = NO_OVERRIDES,
        *,
        device: str = "cpu",
        threads: int = 1,
        min_score: float | None = None,
    ) -> None:
        path = Path(path).expanduser()
        model_path, config = resolve_detector_file(path, overrides)
        assert config.layout and config.input_size and config.resize and config.threshold and config.nms_iou  # noqa: PT018
        self.config, self._layout = config, LAYOUTS[config.layout]
        self._input_size, self._resize_mode = config.input_size, config.resize
        self._threshold, self._nms_iou = config.threshold, config.nms_iou
        self._min_score = min_score or min(_LOW_SCORE_THRESHOLD, self._threshold / 2)
        self._kept_class_indices = _find_class_indices(path, config)
        try:
            self.backend = create_backend(model_path, self._layout.output_names, device=device, threads=threads)
            image = DecodedImage.from_bgr(np.zeros((1, 1), np.uint8))
            outputs = self.backend.run([self.preprocess(image)])  # The first run is slow.
            # A graph that includes NMS takes one image, and its outputs have no batch axis.
            self._has_batch_axis = config.layout != "fewsight" or outputs["boxes"].ndim == 3
            candidates = self._decode_outputs(_select_image(outputs, 0) if self._has_batch_axis else outputs)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise FewsightError(f"{path} does not work as a detector: {error}") from error
        _check_class_count(path, config, candidates, self._kept_class_indices)

    def get_decode_size(self, input_size: Size) -> tuple[Size, None]:
        width, height = (
            max(a, round(_OBJECTS_PER_SIDE * b)) for a, b in zip(self._input_size, input_size, strict=True)
        )
        return (width, height), None

    def preprocess(self, image: DecodedImage) -> UInt8Array:
        return letterbox(image, self._input_size, self._resize_mode)

    def run_batch(self, inputs: Sequence[UInt8Array], *, is_idle: bool = False) -> Sequence[ModelOutputs]:
        if not self._has_batch_axis:
            return [self.backend.run([pixels], is_idle=is_idle) for pixels in inputs]
        outputs = self.backend.run(inputs, is_idle=is_idle)
        return [_select_image(outputs, index) for index in range(len(inputs))]

    def postprocess(self, image: DecodedImage, outputs: ModelOutputs) -> list[Detection]:
        candidates = self._decode_outputs(outputs)
        rows = np.flatnonzero(candidates.scores >= self._min_score)
        if not len(rows):
            return []
        boxes, scores, classes = (values[rows] for values in candidates)
        if classes.ndim == 1:
            class_indices, class_scores = classes.astype(np.intp), scores
        else:
            class_indices, class_scores = classes.argmax(axis=1), classes.max(axis=1)

        image_size = (image.width, image.height)
        boxes = map_boxes_to_frame(boxes, image_size, self._input_size, self._resize_mode)
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        boxes = boxes.clip(0, (*image_size, *image_size))
        # A box that is centered in the padding is an artifact of its edge.
        is_valid = ((centers >= 0) & (centers < image_size) & (boxes[:, 2:] - boxes[:, :2] >= _MIN_BOX_SIDE)).all(1)
        if self._kept_class_indices is not None:
            is_valid &= np.isin(class_indices, self._kept_class_indices)
        rows = np.flatnonzero(is_valid)
        rows = rows[suppress_overlaps(boxes[rows], scores[rows], self._nms_iou)[:MAX_BOXES]]

        detections = []
        for (x0, y0, x1, y1), score, class_index, class_score in zip(
            *(values[rows].tolist() for values in (boxes, scores, class_indices, class_scores)), strict=True
        ):
            box, found_as = (x0, y0, x1, y1), self._create_label(class_index, class_score)
            detections.append(Detection(box, box, found_as=found_as, score=score, is_low_score=score < self._threshold))
        return detections

    def _decode_outputs(self, outputs: ModelOutputs) -> Candidates:
        arrays = [np.asarray(outputs[name], np.float32) for name in self._layout.output_names]
        if not all(np.isfinite(array).all() for array in arrays):  # It would pass for an empty scene.
            raise BadFrame("the detector returned NaN or infinity")
        return self._layout.decode(arrays, self._input_size)

    def _create_label(self, class_index: int, score: float) -> DetectorLabel | None:
        """A class without a name is reported by its index, unless the detector is class-agnostic."""
        labels = self.config.labels or ()
        if not labels and self.config.layout == "fewsight":
            return None
        return DetectorLabel(labels[class_index] if 0 <= class_index < len(labels) else str(class_index), score)


def _select_image(outputs: ModelOutputs, index: int) -> ModelOutputs:
    return {name: output[index] for name, output in outputs.items()}


def _find_class_indices(path: Path, config: DetectorConfig) -> list[int] | None:
    """Return the indices of `config.classes`, each of which is a label or an index."""
    if config.classes is None:
        return None
    labels, indices = config.labels or (), []
    for name in map(str, config.classes):
        if name in labels:
            indices += [index for index, label in enumerate(labels) if label == name]
        elif name.isdecimal():
            indices.append(int(name))
        else:
            remedy = f"it has {', '.join(dict.fromkeys(labels))}" if labels else "give its index, or the labels"
            raise FewsightError(f"{path} has no class named {name!r}; {remedy}")
    return indices


def _check_class_count(
    path: Path, config: DetectorConfig, candidates: Candidates, kept_class_indices: Sequence[int] | None
) -> None:
    class_count = len(config.labels) if config.labels else None
    if candidates.classes.ndim == 2:
        label_count, class_count = class_count, candidates.classes.shape[1]
        # RF-DETR has one logit more than it has classes.
        if label_count and not 0 <= class_count - label_count <= (config.layout == "detr-sigmoid"):
            raise FewsightError(f"{path} has {class_count} classes, but {label_count} labels")
    if class_count and kept_class_indices and max(kept_class_indices) >= class_count:
        raise FewsightError(f"{path} has no class {max(kept_class_indices)}; its indices are 0 to {class_count - 1}")
