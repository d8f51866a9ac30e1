import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsight.core.errors import FewsightError, NotFoundError
from fewsight.gallery.editor import GalleryEditor
from fewsight.gallery.metadata import load_metadata
from fewsight.gallery.scanner import list_classes

TEXT = '# From the ERP.\nsku = "00123"\nprice = 1.99  # EUR\nsince = 2027-01-07\n\n[supplier]\nname = "Müller"\n'
VALUES = {"sku": "00123", "price": 1.99, "since": "2027-01-07", "supplier": {"name": "Müller"}}


def create_editor(directory, content=TEXT, file_name="metadata.toml"):
    editor = GalleryEditor(directory / "gallery", directory / "state")
    editor.root.mkdir()
    editor.add("apple", [b"jpeg"])
    (editor.root / "apple" / file_name).write_bytes(content.encode() if isinstance(content, str) else content)
    return editor


@pytest.mark.parametrize(
    ("content", "file_name"),
    [
        pytest.param(TEXT, "metadata.toml", id="clean"),
        pytest.param("\ufeff" + TEXT.replace("\n", "\r\n"), "Metadata.toml.txt", id="notepad"),
        pytest.param(TEXT.replace("\n", "\r").rstrip(), "METADATA.TOML", id="carriage-returns"),
    ],
)
def test_load_metadata_file_as_editors_save_it_gives_values_without_warning(tmp_path, caplog, content, file_name):
    root = create_editor(tmp_path, content, file_name).root
    assert load_metadata(root).by_label == {"apple": VALUES}
    assert len(list_classes(root)["apple"]) == 1
    assert not caplog.records


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("price = 1,99", "decimal point"),
        ("sku = 00123", "leading zero"),
        ("sku = \u201cA\u201d", "straight quotes"),
        ("unit price = 2", "quote a key"),
        ("größe = 2", "quote a key"),
        ("sku: 1", "key = value"),
        ('path = "C:\\Users"', "backslash"),
        ("sku = 1\nsku = 2", "repeated key"),
        ("price = nan", "finite number"),
        ("code = 12345678901234567890123", "in quotes"),
        pytest.param(f"note = '{'x' * 9000}'", "over the limit", id="too-large"),
        pytest.param(TEXT.encode("utf-16"), "not UTF-8", id="utf-16"),
    ],
)
def test_load_metadata_invalid_file_names_remedy_and_keeps_previous_values(tmp_path, caplog, content, message):
    root = create_editor(tmp_path).root
    previous = load_metadata(root)
    (root / "apple/metadata.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    metadata = load_metadata(root, load_metadata(root, previous))
    assert metadata.by_label == {"apple": VALUES}
    assert message in metadata.errors["apple"]
    assert "apple/metadata.toml" in metadata.errors["apple"]
    assert len(caplog.records) == 1
    assert load_metadata(root).by_label == {}


def test_set_metadata_merge_keeps_comments_and_other_keys(tmp_path):
    editor = create_editor(tmp_path)
    values = editor.set_metadata("apple", {"price": 2.5, "sku": None, "new": 1, "supplier": {"id": 7}}, merge=True)
    assert values == {"price": 2.5, "since": "2027-01-07", "new": 1, "supplier": {"name": "Müller", "id": 7}}
    text = (editor.root / "apple/metadata.toml").read_text()
    assert text.startswith("# From the ERP.\nprice = 2.5  # EUR\nsince = 2027-01-07\n")


_SCALARS = st.text(max_size=5) | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(-1e30, 1e30)
_KEYS = st.sampled_from(["sku", "supplier", "name", "a.b", "", 'ü "x"\n'])
_VALUES = st.recursive(_SCALARS, lambda items: st.lists(items) | st.dictionaries(_KEYS, items), max_leaves=5)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.dictionaries(_KEYS, _VALUES), min_size=2, max_size=2))
def test_set_metadata_any_json_values_are_read_back_unchanged(tmp_path_factory, versions):
    editor = create_editor(tmp_path_factory.mktemp("metadata"))
    for values in versions:
        editor.set_metadata("apple", values)
        assert json.dumps(editor.read_metadata("apple"), sort_keys=True) == json.dumps(values, sort_keys=True)


def test_set_metadata_invalid_request_raises_and_keeps_file(tmp_path):
    editor = create_editor(tmp_path)
    for values in ({"a": [None]}, {"a": float("inf")}, {"a": 2**64}, {"\ud800": 1}, {"a": "x" * 9000}):
        with pytest.raises(FewsightError, match="the metadata"):
            editor.set_metadata("apple", values)
    with pytest.raises(NotFoundError):
        editor.set_metadata("../state", {"sku": "1"})
    assert (editor.root / "apple/metadata.toml").read_text() == TEXT


def test_set_metadata_invalid_file_is_replaced_but_not_merged(tmp_path):
    editor = create_editor(tmp_path, "price = 1,99")
    with pytest.raises(FewsightError, match="decimal point"):
        editor.set_metadata("apple", {"sku": "1"}, merge=True)
    assert editor.set_metadata("apple", {"sku": "1"}) == {"sku": "1"}


def test_gallery_editor_rename_remove_and_restore_keep_metadata(tmp_path):
    editor = create_editor(tmp_path)
    (editor.root / "apple").rename(editor.root / "café")
    (editor.root / unicodedata.normalize("NFD", "café")).mkdir()  # The rename merges the class into this directory.
    editor.rename("café", "pear")
    assert load_metadata(editor.root).by_label == {"pear": VALUES}

    removal = editor.remove("pear")
    editor.add("pear", [b"other"])
    assert load_metadata(editor.root).by_label == {}
    editor.undo(removal.id)
    assert load_metadata(editor.root).by_label == {"pear": VALUES}

    removal = editor.remove("pear")
    editor.add("pear", [b"other"])
    editor.set_metadata("pear", {"sku": "new"})
    editor.undo(removal.id)
    assert load_metadata(editor.root).by_label == {"pear": {"sku": "new"}}
