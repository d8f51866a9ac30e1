"""Read a directory or a zip archive through one interface. An archive is never extracted to disk."""

import functools
import itertools
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from fewsight.config.limits import MAX_ZIP_BYTES, MAX_ZIP_ENTRIES
from fewsight.core.errors import BadFrame, FewsightError
from fewsight.imaging.file_discovery import is_system_file, walk_files
from fewsight.imaging.io import check_file_size, read_bytes

FileReader = Callable[[], bytes]
FileReaders = dict[PurePosixPath, FileReader]

_ENCRYPTED_FLAG = 0x1
_UTF8_NAME_FLAG = 0x800
_EXTRA_FIELD_HEADER = struct.Struct("<HH")  # Field id, payload size.
_UNICODE_PATH_FIELD_ID = 0x7075
_UNICODE_PATH_HEADER = struct.Struct("<BI")  # Version, CRC-32 of the entry's raw name.
_UNICODE_PATH_VERSION = 1


@contextmanager
def open_files(source: str | Path) -> Iterator[FileReaders]:
    """Map the relative path of each file in `source`, in sorted order, to a thread-safe function that reads it."""
    source = Path(source).expanduser()
    if source.is_dir():
        yield {
            PurePosixPath(*Path(path).relative_to(source).parts): functools.partial(read_bytes, path)
            for path in walk_files(source)
        }
        return
    if not source.is_file():
        raise FewsightError(f"no directory or zip archive at {source}")
    try:
        archive = zipfile.ZipFile(source)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise FewsightError(f"{source} is neither a directory nor a complete zip archive") from error
    with archive:
        _check_archive(source, archive.infolist())
        # Some Windows programs separate path components with backslashes.
        named_entries = ((_decode_entry_name(entry).replace("\\", "/"), entry) for entry in archive.infolist())
        entries = {PurePosixPath(name): entry for name, entry in named_entries if not name.endswith("/")}
        read_lock = threading.Lock()  # Concurrent reads corrupt the shared file offset in some Python releases.
        yield {
            path: functools.partial(_read_entry, archive, entries[path], read_lock)
            for path in sorted(entries)
            if not any(map(is_system_file, path.parts))
        }


def count_common_parts(*paths: Sequence[str]) -> int:
    """Return the length of the longest prefix of components that all `paths` share."""
    return len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def _decode_entry_name(entry: zipfile.ZipInfo) -> str:
    """Without the UTF-8 flag, zipfile assumes code page 437. macOS and Info-ZIP write UTF-8 without setting it."""
    if not entry.flag_bits & _UTF8_NAME_FLAG:
        raw_name = entry.orig_filename.encode("cp437")
        with suppress(UnicodeDecodeError):
            return (_find_unicode_path(entry.extra, raw_name) or raw_name).decode()
    return entry.filename


def _find_unicode_path(extra_fields: bytes, raw_name: bytes) -> bytes | None:
    """Return the UTF-8 name that Windows archivers store beside a name in the local code page."""
    expected_header = _UNICODE_PATH_HEADER.pack(_UNICODE_PATH_VERSION, zlib.crc32(raw_name))
    offset = 0
    while offset + _EXTRA_FIELD_HEADER.size <= len(extra_fields):
        field_id, payload_size = _EXTRA_FIELD_HEADER.unpack_from(extra_fields, offset)
        offset += _EXTRA_FIELD_HEADER.size + payload_size
        payload = extra_fields[offset - payload_size : offset]
        if field_id == _UNICODE_PATH_FIELD_ID and payload.startswith(expected_header):
            return payload.removeprefix(expected_header)
    return None


def _check_archive(source: Path, entries: Sequence[zipfile.ZipInfo]) -> None:
    if len(entries) > MAX_ZIP_ENTRIES:
        reason = f"has over the limit of {MAX_ZIP_ENTRIES:,} entries"
    elif sum(entry.file_size for entry in entries) > MAX_ZIP_BYTES:
        reason = f"unpacks to over the limit of {MAX_ZIP_BYTES // 2**30} GiB"
    elif any(entry.flag_bits & _ENCRYPTED_FLAG for entry in entries):
        reason = "needs a password"
    elif any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        reason = "is not compressed with Deflate"  # zipfile bounds the output of no other decompressor.
    else:
        return
    raise FewsightError(f"{source} {reason}; unpack it, and pass the directory")


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, read_lock: threading.Lock) -> bytes:
    check_file_size(entry.file_size)
    try:
        with read_lock, archive.open(entry) as file:
            return file.read(entry.file_size)
    except Exception as error:  # The errors of zipfile and zlib share no base class.
        raise BadFrame(f"cannot unpack it: {error}") from error
