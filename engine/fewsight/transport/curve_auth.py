"""CURVE keys, which control who may send frames and read results. The daemon is always the CURVE server."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import zmq
import zmq.utils.z85

from fewsight.core.errors import FewsightError, check_format_version
from fewsight.transport.addresses import is_loopback_address
from fewsight.utils.filesystem import write_atomically

FORMAT_VERSION = 1
ALLOWLIST_DIRECTORY_NAME = "allowed"

SocketOptions = dict[str, int | bytes]

_SERVER_KEY_FILE_NAME = "server.secret"
_KEY_BYTES = 32
_OWNER_ONLY_UMASK = 0o077

log = logging.getLogger(__name__)


def generate_keys(key_directory: Path, client_names: list[str]) -> list[Path]:
    """Create the daemon's key if it is missing, and an allowed key for each client. Return the clients' key files."""
    allowlist_directory = key_directory / ALLOWLIST_DIRECTORY_NAME
    key_paths = [key_directory / f"{name}.key" for name in client_names]
    allowlist_paths = [allowlist_directory / f"{name}.public" for name in client_names]
    for name, key_path, allowlist_path in zip(client_names, key_paths, allowlist_paths, strict=True):
        if not name or name.startswith(".") or not name.isprintable() or key_path.parent != key_directory:
            raise FewsightError(f"the client name {name!r} is not a valid file name; remove slashes and a leading dot")
        if key_path.exists() or allowlist_path.exists() or client_names.count(name) > 1:
            raise FewsightError(f"{key_directory} already has a client named {name}")
    key_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    allowlist_directory.mkdir(exist_ok=True)
    server_key_path = key_directory / _SERVER_KEY_FILE_NAME
    if not server_key_path.exists():
        public_key, secret_key = zmq.curve_keypair()
        _write_key_file(server_key_path, {"public": public_key, "secret": secret_key})
    (server_key,) = _read_key_file(server_key_path, "public")
    for key_path, allowlist_path in zip(key_paths, allowlist_paths, strict=True):
        public_key, secret_key = zmq.curve_keypair()
        _write_key_file(key_path, {"public": public_key, "secret": secret_key, "server": server_key})
        _write_key_file(allowlist_path, {"public": public_key})
    return key_paths


def load_client_options(key_path: str | Path | None) -> SocketOptions:
    """Return the socket options of a client with the key file `key_path`, or none without one."""
    if key_path is None:
        return {}
    public_key, secret_key, server_key = _read_key_file(Path(key_path).expanduser(), "public", "secret", "server")
    return {"curve_publickey": public_key, "curve_secretkey": secret_key, "curve_serverkey": server_key}


@dataclass(frozen=True)
class CurveAuthConfig:
    """The daemon's `--keys` directory and `--trusted-network` flag. A non-loopback socket needs one of them."""

    keys: Path | None = None
    trusted_network: bool = False

    def get_socket_options(self, address: str, *, can_use_keys: bool = True) -> SocketOptions:
        """Return the options of a daemon socket at `address`, or raise `FewsightError` if it would be exposed."""
        if self.keys and can_use_keys:
            (secret_key,) = _read_key_file(self.keys.expanduser() / _SERVER_KEY_FILE_NAME, "secret")
            return {"curve_server": 1, "curve_secretkey": secret_key}
        if not (self.trusted_network or is_loopback_address(address)):
            remedy = "Run `fewsight keys` and pass --keys, or" if can_use_keys else "imagezmq has no keys, so"
            raise FewsightError(
                f"{address} is not a loopback address, so any host could send frames or read results. "
                f"{remedy} pass --trusted-network if every host on the network is trusted."
            )
        return {}

    def callback(self, domain: str, key: bytes) -> bool:
        """pyzmq's credentials hook. It reads the allowlist for each connection, so changes need no restart."""
        assert self.keys
        allowlist_directory = self.keys.expanduser() / ALLOWLIST_DIRECTORY_NAME
        for allowlist_path in allowlist_directory.glob("[!.]*"):
            try:
                if _read_key_file(allowlist_path, "public") == [key]:
                    return True
            except FewsightError as error:
                log.warning("%s", error)
        log.warning("rejected a client whose key is not in %s", allowlist_directory)
        return False


def _write_key_file(path: Path, keys: dict[str, bytes]) -> None:
    document = {"version": FORMAT_VERSION} | {name: key.decode() for name, key in keys.items()}
    previous_umask = os.umask(_OWNER_ONLY_UMASK)
    try:
        write_atomically(path, json.dumps(document, indent=1).encode() + b"\n")
    finally:
        os.umask(previous_umask)


def _read_key_file(path: Path, *key_names: str) -> list[bytes]:
    try:
        document = json.loads(path.read_bytes())
        check_format_version(path, document["version"], FORMAT_VERSION)
        keys = [document[name].encode() for name in key_names]
        if all(len(zmq.utils.z85.decode(key)) == _KEY_BYTES for key in keys):
            return keys
    except OSError as error:
        raise FewsightError(f"cannot read {path}: {error.strerror}. `fewsight keys` creates keys.") from error
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise FewsightError(
        f"{path} is not a key file with the keys {', '.join(key_names)}; a client takes NAME.key from `fewsight keys`"
    )
