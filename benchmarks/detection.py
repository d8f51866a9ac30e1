"""Recall, precision and `serve` throughput of a trained detector. The results are in docs/detection.md.

python benchmarks/detection.py DETECTOR.onnx GALLERY
"""

import sys

import cv2
import numpy as np
import torch
from torchvision.ops import box_iou

import repository_path  # noqa: F401
from fewsight.bench.load_generator import LoadSpec, measure_load
from fewsight.cli.output import print_table
from fewsight.detection.onnx import OnnxDetector
from fewsight.server.subprocess import start_daemon
from fewsight_export.detection.dataset import open_dataset, split_dataset
from frames import encode_frame
from tests.helpers.datasets import DATA_DIRECTORY

NOVEL_CLASSES = {"cake", "honey", "milk", "pasta", "tea"}
MATCH_IOU = 0.5
FRAME_SIZE = 480
EMPTY_FRAME_GRAY_LEVELS = range(60, 200)
CAMERA_COUNTS = (1, 4)
DURATION_S = 4


def measure_recall_and_precision(detector_path, images):
    """Print class-agnostic recall and precision, for images without and with a novel class."""
    detector, rows = OnnxDetector(detector_path), []
    base_images = [image for image in images if not image.class_names & NOVEL_CLASSES]
    novel_images = [image for image in images if image.class_names & NOVEL_CLASSES]
    for group_name, group_images in (("base", base_images), ("novel", novel_images)):
        matched_count = ground_truth_count = detection_count = 0
        for image in group_images:
            true_boxes = torch.tensor([annotation.box for annotation in image.objects]).view(-1, 4)
            detections = [detection for detection in detector.detect(image.decode(), 0) if not detection.is_low_score]
            detected_boxes = torch.tensor([detection.box for detection in detections]).view(-1, 4)
            matched_count += int((box_iou(true_boxes, detected_boxes) >= MATCH_IOU).any(1).sum())
            ground_truth_count += len(true_boxes)
            detection_count += len(detected_boxes)
        recall, precision = 100 * matched_count / ground_truth_count, 100 * matched_count / max(detection_count, 1)
        rows.append((group_name, f"{recall:.0f}", f"{precision:.0f}", f"{detection_count / len(group_images):.1f}"))
    print_table("On the test split", ("classes", "recall", "precision", "boxes per image"), rows)


def measure_throughput(detector_path, gallery_directory, images):
    """Print the frame rate of a real daemon, on `images` and on empty frames."""
    workloads = {
        "shelves": [encode_frame(cv2.resize(image.decode().to_bgr(), (FRAME_SIZE, FRAME_SIZE))) for image in images],
        "empty scene": [
            encode_frame(np.full((FRAME_SIZE, FRAME_SIZE, 3), level, np.uint8)) for level in EMPTY_FRAME_GRAY_LEVELS
        ],
    }
    rows = []
    with start_daemon("--gallery", gallery_directory, "--find", detector_path) as daemon:
        for name, jpegs in workloads.items():
            results = [
                measure_load(
                    daemon.lossless_endpoint, daemon.results_address, LoadSpec(jpegs, camera_count), DURATION_S
                )
                for camera_count in CAMERA_COUNTS
            ]
            rows.append((name, *(f"{result.throughput_fps:.0f}" for result in results)))
    print_table(f"Frames per second, distinct {FRAME_SIZE}x{FRAME_SIZE} JPEGs", ("", "1 camera", "4 cameras"), rows)


if __name__ == "__main__":
    detector_path, gallery_directory = sys.argv[1:]
    with open_dataset(DATA_DIRECTORY / "shelves") as all_images:
        _, test_images = split_dataset(all_images)
        measure_recall_and_precision(detector_path, test_images)
        measure_throughput(detector_path, gallery_directory, test_images)
