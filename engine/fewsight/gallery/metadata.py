"""Read and edit class metadata, such as a SKU and a price, in `LABEL/metadata.toml`."""

import json
import logging
import math
import re
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from datetime import date, time
from pathlib import Path
from typing import Any

import tomli

from fewsight.core.errors import FewsightError
from fewsight.core.events import ClassMetadata
from fewsight.core.prediction import RESERVED_LABELS
from fewsight.gallery.scanner import METADATA_FILE_NAME, group_class_directories, is_metadata_file
from fewsight.imaging.file_discovery import walk_files
from fewsight.utils.filesystem import write_atomically

MAX_METADATA_BYTES = 8 * 2**10  # As JSON. Every result repeats it for each object of the class.

_MAX_FILE_BYTES = 2**20
_MAX_DEPTH = 16
_INTEGER_RANGE = range(-(2**63), 2**63)
_MAX_QUOTED_LENGTH = 80
# The remedy for a line that is not valid TOML is that of the first pattern that it matches.
_SYNTAX_REMEDIES = {
    "[\u201c-\u201f\u2018-\u201b\u00ab\u00bb]": 'use straight quotes, as in sku = "A-1"',
    "\u00a0": "replace the no-break space with a space",
    r"^[^=\[]*$": 'write each line as key = value, such as sku = "A-1"',
    r"^[^=\"'\[]*[^\w\s.=\"'\[-][^=]*=|^[\w-]+ +[\w-][^=]*=": 'quote a key with spaces or accents: "unit price" = 2',
    r"=\s*-?[\d.]+,\d": "write a number with a decimal point and no separators, as in price = 1299.50",
    r'=\s*".*\\': "write a backslash as \\\\, or use single quotes",
    r"=\s*[^\s\"'\[{]": 'put text, and digits with a leading zero, in quotes, as in sku = "00123"',
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GalleryMetadata:
    """The metadata of a gallery's classes.

    Attributes:
        by_label: The values of each class that has any. They are valid as JSON and as msgpack. Do not mutate them.
        errors: The error message for each label whose file is invalid.
    """

    by_label: dict[str, ClassMetadata] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


def load_metadata(root: str | Path, previous: GalleryMetadata | None = None) -> GalleryMetadata:
    """Read the metadata of every class in the gallery `root`.

    An invalid file must not stop recognition, so it is logged, and its class keeps its values from `previous`.
    """
    previous, metadata = previous or GalleryMetadata(), GalleryMetadata()
    for label, directories in group_class_directories(Path(root).expanduser()).items():
        try:
            path = None if label in RESERVED_LABELS else find_metadata_file(directories)
            values = read_metadata_file(path) if path else {}
        except (FewsightError, OSError) as error:
            values = previous.by_label.get(label, {})
            metadata.errors[label] = str(error)
            if previous.errors.get(label) != str(error):
                log.warning("the class %s %s metadata: %s", label, "keeps its previous" if values else "has no", error)
        if values:
            metadata.by_label[label] = values
    return metadata


def find_metadata_file(directories: Sequence[Path]) -> Path | None:
    """Return the shallowest file of the class in `directories`. A restore or a merge can put it in a subdirectory."""
    files = (file for directory in directories for file in walk_files(directory, (directory.parent.resolve(),)))
    paths = map(Path, filter(is_metadata_file, files))
    return min(paths, key=lambda path: (len(path.parts), path.name != METADATA_FILE_NAME), default=None)


def read_metadata_file(path: Path) -> ClassMetadata:
    """Return the file's values, with dates and times as ISO 8601 strings. Raises FewsightError if it is invalid."""
    return _parse_metadata(_read_text(path), str(path))


def write_metadata(directories: Sequence[Path], values: Mapping[str, Any], *, merge: bool) -> ClassMetadata:
    """Set the metadata of the class in `directories`, and return all of it. The file keeps its comments and layout.

    Args:
        directories: The existing directories of the class.
        values: JSON values. A key whose value is None is removed.
        merge: Whether to keep the keys that `values` lacks, as a JSON merge patch does (RFC 7396).
    """
    import tomlkit  # Slow to import.

    _convert_value(values, "the metadata", allow_null=True)
    path = find_metadata_file(directories)
    text, current_values = "", {}
    try:
        if path:
            text, current_values = _read_text(path), read_metadata_file(path)
    except FewsightError:
        if merge:  # Otherwise the invalid file is replaced.
            raise
    document = tomlkit.parse(text)
    _update_table(document, current_values, values, merge)
    text = tomlkit.dumps(document)
    updated_values = _parse_metadata(text, "the metadata")
    # A symbolic link is kept, so that classes can share one file.
    write_atomically(path.resolve() if path else directories[0] / METADATA_FILE_NAME, text.encode())
    return updated_values


def _update_table(
    table: MutableMapping[str, Any], current_values: Mapping[str, Any], values: Mapping[str, Any], merge: bool
) -> None:
    """Apply `values` to the TOML `table`, which parses as `current_values`. Unchanged entries are not rewritten."""
    for key in current_values:
        if values.get(key) is None and (key in values or not merge):
            del table[key]
    for key, value in values.items():
        current_value = current_values.get(key)
        if isinstance(value, Mapping) and isinstance(current_value, dict):
            _update_table(table[key], current_value, value, merge)
        elif value is not None and json.dumps(value) != json.dumps(current_value):
            table[key] = _remove_nulls(value)


def _remove_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return value


def _read_text(path: Path) -> str:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
            raise FewsightError(f"{path} must be a regular file of at most {_MAX_FILE_BYTES // 2**20} MiB")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise FewsightError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FewsightError(f"{path} is not UTF-8; save it with that encoding") from error


def _parse_metadata(text: str, source: str) -> ClassMetadata:
    try:
        values = _convert_value(tomli.loads(text), source)
    except tomli.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1].strip()[:_MAX_QUOTED_LENGTH]
        remedies = (f"; {text}" for pattern, text in _SYNTAX_REMEDIES.items() if re.search(pattern, line, re.ASCII))
        remedy = "; remove the repeated key" if "overwrite" in error.msg else next(remedies, "")
        raise FewsightError(f"{source} is not valid TOML: {error}: {line!r}{remedy}") from error
    except (RecursionError, ValueError) as error:
        raise FewsightError(f"{source} is not valid TOML: {error}") from error
    if (size := len(json.dumps(values, ensure_ascii=False).encode())) > MAX_METADATA_BYTES:
        raise FewsightError(f"{source} has {size} bytes as JSON, which is over the limit of {MAX_METADATA_BYTES}")
    return values


def _convert_value(value: Any, source: str, keys: tuple[str, ...] = (), *, allow_null: bool = False) -> Any:
    """Return `value` as a value that TOML, JSON and msgpack can all represent, or raise FewsightError."""
    if len(keys) > _MAX_DEPTH:
        raise FewsightError(f"in {source}: {keys[0]!r} is nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {
            _convert_value(key, source, keys): _convert_value(item, source, (*keys, key), allow_null=allow_null)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_convert_value(item, source, (*keys, str(index))) for index, item in enumerate(value)]
    if isinstance(value, date | time):
        return value.isoformat()
    if (
        (isinstance(value, str) and not re.search("[\ud800-\udfff]", value))
        or (isinstance(value, int) and value in _INTEGER_RANGE)
        or (isinstance(value, float) and math.isfinite(value))
        or (value is None and allow_null)
    ):
        return value
    raise FewsightError(
        f"in {source}: {'.'.join(keys)!r} must be valid text, a boolean, a finite number or a 64-bit integer, "
        f"not {ascii(value)[:_MAX_QUOTED_LENGTH]}; put a long number in quotes"
    )
