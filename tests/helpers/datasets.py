"""The location of the public data sets, and their split by class."""

import os
from pathlib import Path

from fewsight.utils.cache_paths import get_cache_directory

DATA_DIRECTORY = Path(os.environ.get("FEWSIGHT_DATA", Path(__file__).resolve().parents[3] / "shared/data"))


def list_split_classes(dataset_name, split):
    """Return the class directories of a split: those at even indices for `fit`, and at odd indices for `report`."""
    first_index = ("fit", "report").index(split)
    return sorted((DATA_DIRECTORY / dataset_name).iterdir())[first_index::2]


def get_split(dataset_name, split):
    """Return a cached directory of symbolic links to the classes of a split."""
    split_directory = get_cache_directory(f"benchmarks/{split}/{dataset_name}")
    for class_directory in list_split_classes(dataset_name, split):
        link = split_directory / class_directory.name
        if not link.is_symlink():
            link.symlink_to(class_directory)
    return split_directory
