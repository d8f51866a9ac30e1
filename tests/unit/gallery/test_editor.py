import errno
import itertools
import json
import os
import time
import unicodedata
from pathlib import Path

import pytest

from fewsight.core.errors import NotFoundError
from fewsight.gallery import trash
from fewsight.gallery.editor import GalleryEditor
from fewsight.gallery.scanner import list_classes

CLASS_IMAGES = {label: {f"{label} {index}".encode() for index in range(3)} for label in ("bolt", "gear")}


class SimulatedCrash(BaseException):
    """No handler in the product catches it, so it stops an operation as a kill does."""


def create_editor(directory):
    (directory / "gallery").mkdir(parents=True)
    editor = GalleryEditor(directory / "gallery", directory / "state")
    for label, images in CLASS_IMAGES.items():
        editor.add(label, sorted(images))
    return editor


def read_classes(editor):
    """Return sorted lists, so that a duplicated image is detected."""
    classes = list_classes(editor.root, may_be_empty=True)
    return {label: sorted(Path(path).read_bytes() for path in paths) for label, paths in classes.items()}


def get_first_image_path(editor, label):
    return editor.get_relative_path(list_classes(editor.root)[label][0])


def run_until_fault(operation, call_index, error):
    """Raise `error` in place of one call that syncs, renames or deletes. Return whether that call was reached."""
    call_counter = itertools.count()

    def wrap(function):
        def call_or_raise(*arguments, **options):
            if next(call_counter) == call_index:
                raise error
            return function(*arguments, **options)

        return call_or_raise

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((os, "fsync"), (Path, "replace"), (Path, "unlink"), (os, "rmdir")):
            patch.setattr(owner, name, wrap(getattr(owner, name)))
        try:
            operation()
        except type(error):
            return True
    return next(call_counter) > call_index


@pytest.fixture(autouse=True)
def _skip_fsync(monkeypatch):
    """These tests make thousands of writes. test_filesystem.py checks the syncs."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def editor(tmp_path):
    return create_editor(tmp_path)


def test_undo_class_after_101_image_removals_restores_everything(editor):
    image_paths = editor.add("nut", [f"nut {index}".encode() for index in range(101)])
    expected = read_classes(editor)
    removals = [editor.remove("bolt"), *(editor.remove("nut", editor.get_relative_path(path)) for path in image_paths)]
    assert editor.list_removals() == removals[::-1]
    for removal in removals:
        editor.undo(removal.id)
    assert read_classes(editor) == expected


def test_trash_over_limit_evicts_only_oldest_of_same_kind(editor, monkeypatch, caplog):
    monkeypatch.setattr(trash, "MAX_REMOVALS_PER_KIND", 2)
    class_removal = editor.remove("bolt")
    image_removals = [editor.remove("gear", get_first_image_path(editor, "gear")) for _ in range(3)]
    assert editor.list_removals() == [image_removals[2], image_removals[1], class_removal]
    assert f"permanently deleted {image_removals[0].path}" in caplog.text


def test_trash_clock_set_back_keeps_newest_removal(editor, monkeypatch):
    monkeypatch.setattr(trash, "MAX_REMOVALS_PER_KIND", 1)
    editor.remove("bolt")
    monkeypatch.setattr(time, "time_ns", lambda: 1)
    newest_removal = editor.remove("gear")
    assert editor.list_removals() == [newest_removal]


@pytest.mark.parametrize("error", [SimulatedCrash(), OSError(errno.EIO, "I/O error")], ids=["crash", "io_error"])
@pytest.mark.parametrize("is_class", [True, False], ids=["class", "image"])
def test_remove_and_undo_interrupted_at_any_step_leave_exactly_one_copy(tmp_path, is_class, error):
    for call_index in itertools.count():
        directory = tmp_path / str(call_index)
        editor = create_editor(directory)
        expected, image_path = read_classes(editor), None if is_class else get_first_image_path(editor, "bolt")

        def remove_and_undo(editor=editor, image_path=image_path):
            editor.undo(editor.remove("bolt", image_path).id)

        if not run_until_fault(remove_and_undo, call_index, error):
            break
        if isinstance(error, SimulatedCrash):
            editor = GalleryEditor(editor.root, directory / "state")
        is_in_gallery, removals = read_classes(editor) == expected, editor.list_removals()
        assert len(removals) == (0 if is_in_gallery else 1), call_index
        for removal in removals:
            editor.undo(removal.id)
        assert read_classes(editor) == expected, call_index
        assert not list(editor.root.rglob(".*")), call_index
        assert not list(directory.glob("state/trash/*")), call_index
    assert call_index > 15


def test_remove_image_added_during_copy_is_restored(editor, monkeypatch):
    write_atomically = trash.write_atomically

    def add_image_and_write(path, content):
        (editor.root / "bolt/late.jpg").write_bytes(b"late")
        write_atomically(path, content)

    monkeypatch.setattr(trash, "write_atomically", add_image_and_write)
    editor.undo(editor.remove("bolt").id)
    assert set(read_classes(editor)["bolt"]) == CLASS_IMAGES["bolt"] | {b"late"}


def test_remove_class_with_pipe_and_link_keeps_link_target(editor, tmp_path):
    (tmp_path / "external.jpg").write_bytes(b"external")
    (editor.root / "bolt/link.jpg").symlink_to(tmp_path / "external.jpg")
    os.mkfifo(editor.root / "bolt/pipe")
    editor.undo(editor.remove("bolt").id)
    assert (editor.root / "bolt/link.jpg").is_symlink()
    assert set(read_classes(editor)["bolt"]) == CLASS_IMAGES["bolt"] | {b"external"}


def test_undo_reused_label_keeps_both_contents(editor):
    removal = editor.remove("bolt")
    editor.add("bolt", [b"new"])
    editor.undo(removal.id)
    assert set(read_classes(editor)["bolt"]) == CLASS_IMAGES["bolt"] | {b"new"}


@pytest.mark.parametrize(
    "record", ["", "[]", json.dumps({"version": 2, "path": "bolt", "time": 0})], ids=["empty", "list", "newer"]
)
def test_trash_unreadable_record_is_skipped_and_kept(editor, tmp_path, record, caplog):
    entry = tmp_path / "state/trash" / editor.remove("bolt").id
    (entry / "removal.json").write_text(record)
    editor = GalleryEditor(editor.root, tmp_path / "state")
    removal = editor.remove("gear")
    assert editor.list_removals() == [removal]
    assert len(list(entry.glob("content/*"))) == 3
    assert f"skipped the trash entry {entry}" in caplog.text


def test_rename_class_with_two_directories_never_splits_it(tmp_path):
    for call_index in itertools.count():
        editor = create_editor(tmp_path / str(call_index))
        for label, form in (("bolt", "NFC"), ("gear", "NFD")):
            (editor.root / label).rename(editor.root / unicodedata.normalize(form, "dé"))
        (expected_images,) = read_classes(editor).values()
        is_interrupted = run_until_fault(lambda editor=editor: editor.rename("dé", "die"), call_index, SimulatedCrash())
        assert list(read_classes(editor).values()) == [expected_images]
        if not is_interrupted:
            break
    assert list(read_classes(editor)) == ["die"]


def test_add_failure_at_any_step_adds_all_images_or_none(tmp_path):
    images = [min(CLASS_IMAGES["bolt"]), b"first", b"second"]
    for call_index in itertools.count():
        editor, error = create_editor(tmp_path / str(call_index)), OSError(errno.ENOSPC, "No space left on device")
        is_interrupted = run_until_fault(lambda editor=editor: editor.add("bolt", images), call_index, error)
        assert set(read_classes(editor)["bolt"]) in (CLASS_IMAGES["bolt"], CLASS_IMAGES["bolt"] | set(images))
        if not is_interrupted:
            break
    assert call_index > len(images)


def test_permanent_deletion_leaves_no_copy(editor, tmp_path):
    removal = editor.remove("gear", get_first_image_path(editor, "gear"))
    editor.purge_removal(removal.id)
    editor.delete_permanently("gear", get_first_image_path(editor, "gear"))
    editor.delete_permanently("bolt")
    assert [path.parent.name for path in tmp_path.rglob("*") if path.is_file()] == ["gear"]
    with pytest.raises(NotFoundError, match=removal.id):
        editor.undo(removal.id)
