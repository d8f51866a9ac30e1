"""Parsing of Pascal VOC and COCO annotations, and dataset splitting and sampling."""

import json
import zipfile

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight import FewsightError
from fewsight_export.detection.annotations import BoxAnnotation
from fewsight_export.detection.dataset import (
    AnnotatedImage,
    count_boxes,
    open_dataset,
    resolve_class_names,
    sample_shots,
    split_dataset,
)

JPEG = cv2.imencode(".jpg", np.zeros((60, 80, 3), np.uint8))[1].tobytes()
VOC = """<annotation><filename>a.jpg</filename><size><width>80</width><height>60</height></size>
<object><name>thé vert</name><bndbox><xmin>10</xmin><ymin>20</ymin><xmax>30</xmax><ymax>50</ymax></bndbox></object>
<object><name>thé vert</name><difficult>1</difficult>
<bndbox><xmin>40</xmin><ymin>0</ymin><xmax>90</xmax><ymax>9</ymax></bndbox></object></annotation>"""
COCO = json.dumps(
    {
        "images": [{"id": 7, "file_name": "a.jpg", "width": 80, "height": 60}],
        "categories": [{"id": 3, "name": "thé vert"}],
        "annotations": [
            {"image_id": 7, "category_id": 3, "bbox": [10, 20, 20, 30]},
            {"image_id": 7, "category_id": 3, "bbox": [40, 0, 40, 9], "iscrowd": 1},
        ],
    }
)

# Test id -> (files, the dataset path relative to their directory).
VALID_LAYOUTS = {
    "voc_directories": ({"JPEGImages/a.jpg": JPEG, "SegmentationClass/a.png": b"", "Annotations/a.xml": VOC}, ""),
    "voc_stale_filename": ({"renamed.JPG": JPEG, "a.jpg": b"", "renamed.xml": VOC, "project.xml": "<project/>"}, ""),
    "voc_windows": ({"a.jpg": JPEG, "boxes.xml": VOC.replace("a.jpg", "C:\\images\\a.jpg").encode("utf-16")}, ""),
    "voc_class_spelling": ({"a.jpg": JPEG, "a.xml": VOC.replace("thé vert</name><d", " Thé  Vert </name><d")}, ""),
    "voc_swapped_x": ({"a.jpg": JPEG, "a.xml": VOC.replace(">10<", ">30.0<").replace("<xmax>30", "<xmax> 10")}, ""),
    "coco_with_bom": ({"a.jpg": JPEG, "_annotations.coco.json": COCO.encode("utf-8-sig"), "notes.json": "[]"}, ""),
    "coco_file_as_source": (
        {"val/a.jpg": JPEG, "annotations/val.json": COCO, "annotations/old.json": COCO},
        "annotations/val.json",
    ),
    "coco_nfd_filename": ({"cafe\u0301.jpg": JPEG, "a.json": COCO.replace("a.jpg", " café.jpg")}, ""),
    "coco_filename_case": ({"A.JPG": JPEG, "a.png": b"", "a.json": COCO}, ""),
}
# Test id -> (files beside a.jpg, the expected error).
INVALID_FILES = {
    "truncated_xml": ({"a.xml": VOC[:-9]}, "cannot parse a.xml"),
    "missing_coordinate": ({"a.xml": VOC.replace("<xmin>10</xmin>", "")}, "four finite coordinates"),
    "nan_coordinate": ({"a.xml": VOC.replace(">10<", ">nan<")}, "four finite coordinates"),
    "missing_bbox": ({"a.json": COCO.replace('"bbox"', '"box"')}, "missing key 'bbox'"),
    "undefined_category": ({"a.json": COCO.replace('"id": 3', '"id": 4')}, "not defined"),
    "null_class_name": ({"a.json": COCO.replace('"th\\u00e9 vert"', "null")}, "printable class name"),
    "null_coordinate": ({"a.json": COCO.replace("[10,", "[null,")}, "a bbox of image_id 7"),
    "missing_image": ({"a.json": COCO.replace("a.jpg", "b.jpg")}, "a.json refers to 'b.jpg'"),
    "duplicate_annotation": ({"a.json": COCO, "a.xml": VOC}, "both annotate a.jpg"),
    "ambiguous_image": ({"a.png": JPEG, "a.xml": VOC}, "matches both a.jpg and a.png"),
    "yolo_format": ({"a.txt": "0 0.5 0.5 0.1 0.1"}, "found no boxes"),
}


def load_objects(directory, files, source=""):
    """Write `files` to `directory`, open `source` in it as a dataset, and return each image's boxes."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with open_dataset(directory / source) as images:
        return [image.objects for image in images]


@pytest.mark.parametrize(("files", "source"), VALID_LAYOUTS.values(), ids=VALID_LAYOUTS)
def test_open_dataset_with_valid_layout_returns_the_same_boxes(tmp_path, files, source):
    expected = BoxAnnotation("thé vert", (10, 20, 30, 50), False), BoxAnnotation("thé vert", (40, 0, 80, 9), True)
    assert load_objects(tmp_path, files, source) == [expected]


@pytest.mark.parametrize(("files", "message"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_open_dataset_with_invalid_file_reports_the_cause(tmp_path, files, message):
    with pytest.raises(FewsightError, match=message):
        load_objects(tmp_path, {"a.jpg": JPEG, **files})


def test_open_dataset_with_mismatched_image_size_skips_the_image(tmp_path, caplog):
    with pytest.raises(FewsightError, match="none of the annotated images"):
        load_objects(tmp_path, {"a.jpg": JPEG, "a.xml": VOC.replace(">80<", ">160<")})
    assert "a.xml declares 160x60" in caplog.text


def test_open_dataset_with_undeclared_zip_encoding_finds_non_ascii_image(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("caf__.jpg", JPEG)
        archive.writestr("boxes.json", COCO.replace("a.jpg", "café.jpg"))
    # A UTF-8 name without the UTF-8 flag, as macOS writes it.
    content = (tmp_path / "data.zip").read_bytes().replace(b"caf__", "café".encode())
    expected = load_objects(tmp_path / "plain", {"a.jpg": JPEG, "boxes.json": COCO}, "")
    assert expected
    assert load_objects(tmp_path, {"data.zip": content}, "data.zip") == expected


def test_resolve_class_names_with_typo_suggests_the_closest_name():
    with pytest.raises(FewsightError, match="did you mean honey"):
        resolve_class_names(["tea", "hony"], ["honey", "tea"], "--leave-out")


@given(st.lists(st.text("abc", max_size=4), max_size=30), st.integers(1, 4), st.integers(0, 99))
def test_sample_shots_from_train_split_returns_requested_count_and_no_test_image(classes_by_image, shot_count, seed):
    images = [
        AnnotatedImage(str(index), bytes, (9, 9), tuple(BoxAnnotation(name, (0, 0, 5, 5), False) for name in names))
        for index, names in enumerate(["ab", *classes_by_image])
    ]
    train_images, test_images = split_dataset(images)
    support_images = sample_shots(train_images, ["a", "b"], shot_count, seed)
    available_counts = count_boxes(train_images)
    assert count_boxes(support_images) == {name: min(shot_count, available_counts[name]) for name in "ab"}
    assert {image.digest for image in support_images}.isdisjoint(image.digest for image in test_images)
