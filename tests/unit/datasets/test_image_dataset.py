import zipfile

import cv2
import numpy as np
import pytest

from fewsight import FewsightError
from fewsight.datasets.archives import open_files
from fewsight.datasets.image_dataset import group_images_by_class, load_image_dataset

PNG = cv2.imencode(".png", np.zeros((8, 8), np.uint8))[1].tobytes()
FLAT_NAMES = ["a/1.png", "a/2.png", "b/1.png", "b/2.png", "b/3.PNG"]
IGNORED_NAMES = ["__MACOSX/a/._1.png", "a/.DS_Store", "a/Thumbs.db", "README.txt", "_unknown/1.png", "_unknown/2.png"]


def load_class_sizes(tmp_path, names, layout="auto"):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for name in names:
            archive.writestr(name, PNG[:20] if "truncated" in name else PNG)
    with open_files(tmp_path / "data.zip") as files:
        groups = load_image_dataset(files, group_images_by_class(files, layout), (4, 4)).groups
    return [list(map(len, group)) for group in groups]


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(FLAT_NAMES, id="flat"),
        pytest.param([f"my data/images/{name}" for name in FLAT_NAMES], id="common_prefix"),
        pytest.param([name.replace("/", "\\") for name in FLAT_NAMES], id="backslashes"),
        pytest.param([*FLAT_NAMES, *IGNORED_NAMES], id="system_files_and_reserved_labels"),
        pytest.param([*FLAT_NAMES[:-1], "b/more/3.png"], id="nested_directory"),
        pytest.param([*FLAT_NAMES, "a/truncated.png", "single/1.png", "loose.png"], id="unusable_images"),
    ],
)
def test_load_image_dataset_archive_variants_give_same_classes(tmp_path, names):
    assert load_class_sizes(tmp_path, names) == [[2, 3]]


def test_group_images_by_class_detects_groups_unless_layout_is_flat(tmp_path):
    names = [f"{group}/{name}" for group in ("Greek", "Latin") for name in FLAT_NAMES]
    assert load_class_sizes(tmp_path, names) == [[2, 3], [2, 3]]
    assert load_class_sizes(tmp_path, names, "flat") == [[5, 5]]


def test_group_images_by_class_train_test_split_raises(tmp_path):
    with pytest.raises(FewsightError, match="split into test, train"):
        load_class_sizes(tmp_path, [f"{split}/{name}" for split in ("train", "test") for name in FLAT_NAMES])
