import errno
import os
import stat
import time

import pytest

from fewsight.utils.filesystem import (
    STALE_FILE_AGE_S,
    copy_durably,
    create_directory_durably,
    rename_durably,
    write_atomically,
)


@pytest.fixture
def synced_entries(monkeypatch):
    """For each synced inode, the entries that it had at that time, or None for a file."""
    entries_by_inode, fsync = {}, os.fsync

    def record_and_sync(descriptor):
        status = os.fstat(descriptor)
        entries_by_inode[status.st_ino] = sorted(os.listdir(descriptor)) if stat.S_ISDIR(status.st_mode) else None
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_and_sync)
    return entries_by_inode


def index_by_inode(entries_by_path):
    return {path.stat().st_ino: entries for path, entries in entries_by_path.items()}


def test_write_atomically_syncs_file_and_renamed_entry(tmp_path, synced_entries):
    write_atomically(tmp_path / "file", b"content")
    assert synced_entries == index_by_inode({tmp_path / "file": None, tmp_path: ["file"]})


def test_rename_durably_syncs_both_directories(tmp_path, synced_entries):
    (tmp_path / "source/file").mkdir(parents=True)
    rename_durably(tmp_path / "source/file", tmp_path / "target")
    assert synced_entries == index_by_inode({tmp_path / "source": [], tmp_path: ["source", "target"]})


def test_create_directory_durably_syncs_each_parent(tmp_path, synced_entries):
    create_directory_durably(tmp_path / "a/b")
    assert synced_entries == index_by_inode({tmp_path: ["a"], tmp_path / "a": ["b"]})


def test_copy_durably_syncs_whole_tree(tmp_path, synced_entries):
    (tmp_path / "source/nested").mkdir(parents=True)
    (tmp_path / "source/nested/file").write_text("content")
    copy_durably(tmp_path / "source", target := tmp_path / "target")
    assert (target / "nested/file").read_text() == "content"
    assert synced_entries == index_by_inode(
        {tmp_path: ["source", "target"], target: ["nested"], target / "nested": ["file"], target / "nested/file": None}
    )


def test_write_atomically_directory_sync_error_raises_unless_unsupported(tmp_path, monkeypatch):
    def fail_on_directory(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(os, "fsync", fail_on_directory)
    error_code = errno.EINVAL
    write_atomically(tmp_path / "file", b"content")
    assert (tmp_path / "file").read_bytes() == b"content"
    error_code = errno.EIO
    with pytest.raises(OSError, match=r"Input/output error.*file"):
        write_atomically(tmp_path / "file", b"content")


def test_write_atomically_deletes_only_stale_temporary_files(tmp_path):
    for name in (".fewsight-stale", ".hidden"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, time.time() - 2 * STALE_FILE_AGE_S))
    (tmp_path / ".fewsight-in-use").touch()
    write_atomically(tmp_path / "image.jpg", b"")
    assert sorted(os.listdir(tmp_path)) == [".fewsight-in-use", ".hidden", "image.jpg"]
