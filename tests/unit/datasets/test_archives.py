import struct
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fewsight import FewsightError
from fewsight.datasets.archives import open_files

INFO_ZIP_TIMESTAMP_FIELD = b"UT\5\0\1\0\0\0\0"


def write_archive_without_utf8_flag(path, raw_name, extra_fields):
    """zipfile sets the flag for any non-ASCII name, so write a placeholder and replace its bytes."""
    placeholder = "x" * len(raw_name)
    entry = zipfile.ZipInfo(placeholder)
    entry.extra = extra_fields
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(entry, b"content")
    path.write_bytes(path.read_bytes().replace(placeholder.encode(), raw_name))


@pytest.mark.parametrize(
    ("name", "encoding", "has_unicode_path_field"),
    [
        pytest.param("dé/ねじ.png", "utf-8", False, id="utf8"),
        pytest.param("café/1.png", "cp437", False, id="cp437"),
        pytest.param("表示/1.png", "cp932", True, id="shift_jis_with_backslash_byte"),
    ],
)
def test_open_files_without_utf8_flag_decodes_name(tmp_path, name, encoding, has_unicode_path_field):
    raw_name, extra_fields = name.encode(encoding), INFO_ZIP_TIMESTAMP_FIELD
    if has_unicode_path_field:
        payload = struct.pack("<BI", 1, zlib.crc32(raw_name)) + name.encode()
        extra_fields += b"up" + struct.pack("<H", len(payload)) + payload
    write_archive_without_utf8_flag(tmp_path / "data.zip", raw_name, extra_fields)
    with open_files(tmp_path / "data.zip") as files:
        assert {str(path): read() for path, read in files.items()} == {name: b"content"}


def test_open_files_with_utf8_flag_decodes_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("ねじ/1.png", b"")
    with open_files(tmp_path / "data.zip") as files:
        assert list(map(str, files)) == ["ねじ/1.png"]


@pytest.mark.usefixtures("racing_threads")
def test_open_files_concurrent_reads_with_extra_fields_return_correct_content(tmp_path):
    contents = [np.random.default_rng(index).bytes(200) for index in range(3000)]
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for index, content in enumerate(contents):
            entry = zipfile.ZipInfo(f"{index:04}.png")
            entry.extra = INFO_ZIP_TIMESTAMP_FIELD
            archive.writestr(entry, content)
    with open_files(tmp_path / "data.zip") as files, ThreadPoolExecutor(8) as executor:
        assert list(executor.map(lambda read: read(), files.values())) == contents


def test_open_files_truncated_archive_raises(tmp_path):
    (tmp_path / "data.zip").write_bytes(b"PK\3\4")
    with pytest.raises(FewsightError, match="complete zip archive"), open_files(tmp_path / "data.zip"):
        pass
