"""Compare `facebook/detr-resnet-50` as `--find FILE.onnx` with Transformers' own pipeline, on frames of a real video.

fewsight export facebook/detr-resnet-50 -o detr.onnx
python benchmarks/detr.py detr.onnx

The results are in docs/detection.md.
"""

import itertools
import sys

import torch
from PIL import Image
from torchvision.ops import box_iou
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import repository_path  # noqa: F401
from fewsight.cli.output import print_table
from fewsight.detection.onnx import OnnxDetector
from fewsight.imaging.video import VideoReader
from fewsight.inference.hub import clamp_hub_timeout
from tests.helpers.datasets import DATA_DIRECTORY

MODEL_NAME = "facebook/detr-resnet-50"
FRAME_STRIDE = 280
MIN_MATCH_IOU = 0.8


@torch.no_grad()
def compare_detectors(path):
    """Print a row for each box of Transformers, which runs no NMS, with the nearest box of fewsight."""
    clamp_hub_timeout()
    processor = AutoImageProcessor.from_pretrained(MODEL_NAME)
    model, detector = AutoModelForObjectDetection.from_pretrained(MODEL_NAME), OnnxDetector(path)
    rows, is_matched = [], []
    for timestamp, image in itertools.islice(
        VideoReader(str(DATA_DIRECTORY / "videos/bottles.mp4")), 0, None, FRAME_STRIDE
    ):
        outputs = model(**processor(Image.fromarray(image.to_bgr()[..., ::-1]), return_tensors="pt"))
        (expected,) = processor.post_process_object_detection(
            outputs, detector.config.threshold, [(image.height, image.width)]
        )
        detections = detector.detect(image, timestamp)
        ious, indices = box_iou(expected["boxes"], torch.tensor([detection.box for detection in detections])).max(dim=1)
        for class_index, score, iou, index in zip(expected["labels"], expected["scores"], ious, indices, strict=True):
            label, found_as = model.config.id2label[int(class_index)], detections[index].found_as
            is_matched.append(iou >= MIN_MATCH_IOU and found_as.label == label)
            rows.append(
                (
                    f"{timestamp:.1f}",
                    f"{label} {score:.2f}",
                    f"{found_as.label} {found_as.probability:.2f}",
                    f"{iou:.2f}",
                )
            )
    title = f"{sum(map(bool, is_matched))} of {len(rows)} boxes match"
    print_table(title, ("time", "Transformers", "fewsight", "IoU"), rows)


if __name__ == "__main__":
    compare_detectors(sys.argv[1])
