"""Download weights from Hugging Face once, and verify their checksum on every read."""

import hashlib
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError

from fewsight.core.errors import FewsightError
from fewsight.utils.cache_paths import get_cache_directory
from fewsight.utils.filesystem import delete_stale_files, ensure_writable_directory

WEIGHTS_FILE_NAME = "model.safetensors"
_MAX_TIMEOUT_S = 2**31 // 1000


def clamp_hub_timeout() -> None:
    """The hub's client passes `HF_HUB_ETAG_TIMEOUT` to poll(), which raises OverflowError above 2**31 ms."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)


def read_weights(repository: str, revision: str, sha256: str) -> bytes:
    """Return a repository's safetensors file. The network is used only if no intact copy is on disk."""

    def read_intact_copy(cache_directory: Path) -> bytes | None:
        with suppress(OSError):
            path = try_to_load_from_cache(repository, WEIGHTS_FILE_NAME, cache_dir=cache_directory, revision=revision)
            if isinstance(path, str) and hashlib.sha256(content := Path(path).read_bytes()).hexdigest() == sha256:
                return content
        return None

    hub_cache_directory = Path(constants.HF_HUB_CACHE)
    if content := read_intact_copy(hub_cache_directory):
        return content
    # The hub's cache is in the home directory, which may be read-only.
    download_directory = (
        hub_cache_directory if ensure_writable_directory(hub_cache_directory) else get_cache_directory("hub")
    )
    if content := read_intact_copy(download_directory):
        return content
    _download_weights(repository, revision, download_directory)
    if content := read_intact_copy(download_directory):
        return content
    raise FewsightError(f"the download of {repository} has the wrong checksum; try again, and check any proxy")


def _download_weights(repository: str, revision: str, cache_directory: Path) -> None:
    clamp_hub_timeout()
    delete_stale_files(cache_directory / f"models--{repository.replace('/', '--')}" / "blobs", "*.incomplete")
    try:
        # Fail at once without a network. The download retries for 30 s, which only helps after an HTTP error.
        with suppress(HfHubHTTPError):
            url = hf_hub_url(repository, WEIGHTS_FILE_NAME, revision=revision)
            get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        hf_hub_download(
            repository, WEIGHTS_FILE_NAME, revision=revision, cache_dir=cache_directory, force_download=True
        )
    except Exception as error:  # The errors of the hub's client and of its HTTP library share no base class.
        raise FewsightError(
            f"could not download {repository} from {constants.ENDPOINT} into {cache_directory}, which the first run "
            f"needs: {error}. Connect once, or copy a model from another host and pass it with --model."
        ) from error
