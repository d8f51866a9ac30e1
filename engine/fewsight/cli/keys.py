"""The `keys` command."""

import logging
from pathlib import Path
from typing import Annotated

import typer

log = logging.getLogger(__name__)


def keys(
    directory: Annotated[Path, typer.Argument(help="The key directory. It is created if missing.")] = Path("keys"),
    client_names: Annotated[
        list[str] | None, typer.Option("--client", help="A camera or subscriber to allow. Can be repeated.")
    ] = None,
) -> None:
    """Generate keys for ZeroMQ: the directory is for `serve --keys`, and each NAME.key for a client's --key."""
    from fewsight.transport.curve_auth import ALLOWLIST_DIRECTORY_NAME, generate_keys

    for key_path in generate_keys(directory.expanduser(), client_names or []):
        log.info("created %s; move it to that client, which takes it as --key", key_path)
    allowlist_directory = directory / ALLOWLIST_DIRECTORY_NAME
    log.info(
        "start the daemon with --keys %s. To revoke a client, delete its file in %s", directory, allowlist_directory
    )
