import pytest

from fewsight import FewsightError
from fewsight.gallery.scanner import get_class_directory, list_classes


def test_list_classes_missing_directory_raises(tmp_path):
    with pytest.raises(FewsightError, match="no directory at"):
        list_classes(tmp_path / "missing")


def test_list_classes_empty_directory_raises(tmp_path):
    with pytest.raises(FewsightError, match="has no classes"):
        list_classes(tmp_path)


@pytest.mark.parametrize(
    "label",
    ["", "..", "../x", "/tmp/x", "a\\b", ".hidden", " a", "a\n", "a\0", pytest.param("x" * 300, id="long"), "__MACOSX"],
)
def test_get_class_directory_unsafe_label_raises(tmp_path, label):
    with pytest.raises(FewsightError, match="not a valid directory name"):
        get_class_directory(tmp_path, label)
