"""Connect to a Ray cluster, or start a private one."""

import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.utils.cache_paths import get_cache_root

_TOKEN_BYTES = 32


@contextmanager
def open_ray_session(address: str) -> Iterator[None]:
    """Connect to `address`, or start a cluster if it is `local`.

    Enter it before Ray is imported, because Ray reads its environment variables at import.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints notices, such as a worker's death, to stdout.
        if address == "local":
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, it selects loopback on any OS.
            os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(_TOKEN_BYTES)}
            stack.enter_context(disable_cloud_detection())
        import ray

        try:
            ray.init(address, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise FewsightError(f"cannot use Ray at {address}: {error}") from error
        stack.callback(ray.shutdown)
        yield


@contextmanager
def disable_cloud_detection() -> Iterator[None]:
    """Keep a Ray head node that starts in this context from sending requests to cloud metadata services.

    Ray has no setting for this. It sends them even with usage statistics off, unless `~/ray_bootstrap_config.yaml`
    exists. That file must not be left in the user's home directory, so HOME is a temporary directory.
    """
    # Ray's processes must still find the packages and the cache under the real home directory.
    os.environ |= {"PYTHONUSERBASE": site.getuserbase(), "FEWSIGHT_CACHE": str(get_cache_root())}
    original_home = os.path.expanduser("~")
    with tempfile.TemporaryDirectory() as temporary_home:
        Path(temporary_home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = temporary_home
        try:
            yield
        finally:
            os.environ["HOME"] = original_home
