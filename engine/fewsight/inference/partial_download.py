"""Download some tensors of a safetensors file on Hugging Face with range requests, and resume after an interruption."""

import json
import logging
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers
from rich.progress import DownloadColumn, Progress

from fewsight.core.errors import FewsightError
from fewsight.inference.hub import WEIGHTS_FILE_NAME
from fewsight.inference.model_store import compute_file_digest
from fewsight.utils.cache_paths import get_cache_directory, get_cache_root
from fewsight.utils.filesystem import rename_durably
from fewsight.utils.progress import stderr_console

_CACHE_SUBDIRECTORY = "weights"
_HEADER_LENGTH = struct.Struct("<Q")  # A safetensors file is this length, a JSON header, and the tensors' bytes.
_MAX_HEADER_BYTES = 2**24
_HEADER_ALIGNMENT = 8
_PROGRESS_LOG_COUNT = 10

log = logging.getLogger(__name__)


class TensorSelection(NamedTuple):
    """The tensors whose names start with `prefix`, which must be adjacent in the repository's file.

    `digest` is `compute_file_digest` of the safetensors file that holds only them.
    """

    repository: str
    revision: str
    prefix: str
    digest: str


def download_tensors(selection: TensorSelection) -> Path:
    """Return a safetensors file in the cache. The network is used only if no intact copy is there.

    Raises:
        FewsightError: The download fails, or has the wrong checksum.
    """
    file_name = f"{selection.repository.replace('/', '--')}-{selection.digest}.safetensors"
    if _has_digest(path := get_cache_root() / _CACHE_SUBDIRECTORY / file_name, selection.digest):
        return path
    path = get_cache_directory(_CACHE_SUBDIRECTORY) / file_name  # Another directory, if the cache is read-only.
    partial_path = path.with_suffix(".incomplete")
    with FileLock(path.with_suffix(".lock")):
        if _has_digest(path, selection.digest):  # Another process may have held the lock.
            return path
        # A power loss can damage the start of a resumed file, so that case gets a second attempt.
        for _ in range(1 + partial_path.exists()):
            try:
                _complete_download(selection, partial_path)
            except Exception as error:  # The errors of the hub's client and of its HTTP library share no base class.
                raise FewsightError(
                    f"could not download {selection.repository} from {constants.ENDPOINT} into {path.parent}, which "
                    f"the first run needs: {error}. The same command resumes the download. Without a network, run "
                    "`fewsight prepare` with the same --model on another host, and copy its cache directory."
                ) from error
            if _has_digest(partial_path, selection.digest):
                rename_durably(partial_path, path)
                return path
            partial_path.unlink()
    raise FewsightError(
        f"the download of {selection.repository} has the wrong checksum; try again, and check any proxy"
    )


def _has_digest(path: Path, digest: str) -> bool:
    with suppress(OSError):
        return compute_file_digest(path) == digest
    return False


def _complete_download(selection: TensorSelection, partial_path: Path) -> None:
    """Append the missing bytes to `partial_path`. A broken connection is reopened as long as each one adds some."""
    url = hf_hub_url(selection.repository, WEIGHTS_FILE_NAME, revision=selection.revision)
    header, start, stop = _fetch_header(url, selection.prefix)
    with partial_path.open("ab") as file, _report_progress(selection.repository, stop - start) as set_completed:
        file.write(header[file.tell() :])
        while (offset := file.tell() - len(header)) < stop - start:
            try:
                for chunk in _stream_range(url, start + offset, stop):
                    file.write(chunk)
                    set_completed(file.tell() - len(header))
            except Exception as error:  # The HTTP library, and so its errors, depend on the hub client's version.
                if isinstance(error, OSError) or file.tell() - len(header) == offset:
                    raise
                log.warning("resuming the download after an error: %s", error)
        file.flush()
        os.fsync(file.fileno())


def _fetch_header(url: str, prefix: str) -> tuple[bytes, int, int]:
    """Return the header of a file with only the selected tensors, and their byte range in the remote file."""
    (header_length,) = _HEADER_LENGTH.unpack(b"".join(_stream_range(url, 0, _HEADER_LENGTH.size)))
    if header_length > _MAX_HEADER_BYTES:
        raise ValueError("the response is not a safetensors file")
    data_offset = _HEADER_LENGTH.size + header_length
    remote_header = json.loads(b"".join(_stream_range(url, _HEADER_LENGTH.size, data_offset)))
    tensors = {name: tensor for name, tensor in remote_header.items() if name.startswith(prefix)}
    offsets = [offset for tensor in tensors.values() for offset in tensor["data_offsets"]]
    start, stop = min(offsets), max(offsets)
    for tensor in tensors.values():
        tensor["data_offsets"] = [offset - start for offset in tensor["data_offsets"]]
    header = json.dumps(tensors, sort_keys=True).encode()
    header += b" " * (-len(header) % _HEADER_ALIGNMENT)
    return _HEADER_LENGTH.pack(len(header)) + header, data_offset + start, data_offset + stop


def _stream_range(url: str, start: int, stop: int) -> Iterator[bytes]:
    """Yield the bytes from `start` to `stop`, exclusive."""
    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    timeout_s = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout_s) as response:
        if not response.is_success:
            raise ValueError(f"the server returned HTTP {response.status_code} {response.reason_phrase}")
        # A proxy may ignore the range, and send the whole file.
        position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        for chunk in response.iter_bytes():
            yield chunk[max(0, start - position) : stop - position]
            if (position := position + len(chunk)) >= stop:
                return
    raise ValueError(f"the response ends at byte {position}, before byte {stop}")


@contextmanager
def _report_progress(name: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the completed byte count. It draws a bar on a terminal, and logs otherwise."""
    log.info("downloading %.0f MB of %s", total_bytes / 1e6, name)
    if stderr_console.is_terminal:
        columns = *Progress.get_default_columns(), DownloadColumn()
        with Progress(*columns, console=stderr_console, transient=True) as progress:
            task = progress.add_task("Downloading", total=total_bytes)
            yield lambda completed_bytes: progress.update(task, completed=completed_bytes)
        return
    logged_step = 0

    def log_progress(completed_bytes: int) -> None:
        nonlocal logged_step
        if (step := completed_bytes * _PROGRESS_LOG_COUNT // total_bytes) > logged_step:
            logged_step = step
            log.info("downloaded %d%%", 100 * completed_bytes // total_bytes)

    yield log_progress
