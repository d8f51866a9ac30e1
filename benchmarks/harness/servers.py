"""Start daemons and baseline servers. Constructors do not wait, so that several servers start in parallel."""

import contextlib
import hashlib
import os
import sys
import tempfile
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from fewsight.server.subprocess import FEWSIGHT_COMMAND, DaemonProcess, reserve_ports
from fewsight.utils.cache_paths import get_cache_directory
from harness.processes import ChildProcess
from repository_path import REPOSITORY_ROOT

HOST = "127.0.0.1"

_BASELINE_DIRECTORY = REPOSITORY_ROOT / "benchmarks/baselines"
_BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # If inherited, they would slow the baselines' NumPy.
_HTTP_TIMEOUT_S = 10


def _create_environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if name not in _BLAS_OVERRIDES}
    return {**inherited, "ORT_DISABLE_TELEMETRY": "1", "FEWSIGHT_TOKEN": "", "FEWSIGHT_UPLOAD_TOKEN": "", **variables}


def _reserve_addresses(count):
    return [f"tcp://{HOST}:{port}" for port in reserve_ports(count)]


@dataclass(frozen=True)
class Checkout:
    """A source tree of fewsight. A separate cache keeps two versions from evicting each other's files."""

    root: Path
    has_separate_cache: bool = False

    def create_environment(self):
        python_path = os.pathsep.join(filter(None, [str(self.root / "engine"), os.environ.get("PYTHONPATH")]))
        environment = _create_environment(PYTHONPATH=python_path)
        if self.has_separate_cache:
            root_digest = hashlib.sha256(bytes(self.root)).hexdigest()[:8]
            environment["FEWSIGHT_CACHE"] = str(get_cache_directory(f"benchmarks/release-{root_digest}"))
        return environment


class Daemon(ChildProcess):
    """`fewsight serve` of any checkout, controlled only through released flags and `/readyz`."""

    def __init__(
        self,
        checkout,
        gallery_directory,
        model,
        device,
        *options,
        cpu_ids=None,
        environment=(),
        command=FEWSIGHT_COMMAND,
    ):
        live_address, lossless_address, self.results_address = _reserve_addresses(3)
        self.live_endpoint, self.lossless_endpoint = f"sub+bind:{live_address}", f"pull+bind:{lossless_address}"
        (http_port,) = reserve_ports(1)
        self._state_directory = tempfile.TemporaryDirectory()
        self.url = f"http://{HOST}:{http_port}"
        command = [
            *command,
            "serve",
            f"--gallery={gallery_directory}",
            f"--model={model}",
            f"--device={device}",
            f"--frames={self.live_endpoint}",
            f"--frames={self.lossless_endpoint}",
            f"--results={self.results_address}",
            f"--http={HOST}:{http_port}",
            f"--state={self._state_directory.name}",
            *options,
        ]
        super().__init__(command, checkout.create_environment() | dict(environment), cpu_ids)
        addresses = self.live_endpoint, self.lossless_endpoint, self.results_address
        self.get_status = DaemonProcess(self.popen, *addresses, http_port, self.log_path).get_status

    def __exit__(self, *_):
        super().__exit__()
        self._state_directory.cleanup()

    def is_ready(self):
        return self.get_status()["ready"]


class ScriptServer(ChildProcess):
    """A script in baselines/ that receives frames on one ZeroMQ socket, and prints `ready` once it is bound."""

    def __init__(self, script_name, socket_type, *arguments, **variables):
        frames_address, self.results_address = _reserve_addresses(2)
        self.live_endpoint = self.lossless_endpoint = f"{socket_type}+bind:{frames_address}"
        command = [sys.executable, _BASELINE_DIRECTORY / script_name, frames_address, self.results_address, *arguments]
        super().__init__(command, _create_environment(**variables))

    def is_ready(self):
        return "ready" in self.read_log().splitlines()


def start_echo_loop():
    return ScriptServer("echo_loop.py", "pull")


def start_plain_script(gallery_directory, model_path, device, *, is_single_threaded=False):
    """Copies that share a host are single-threaded, because their thread pools would compete for the cores."""
    arguments = ["plain_script.py", "sub", gallery_directory, model_path, device]
    if is_single_threaded:
        return ScriptServer(*arguments, "--single-threaded", OPENBLAS_NUM_THREADS="1")
    return ScriptServer(*arguments)


class LitServeServer(ChildProcess):
    def __init__(self, model_path, device, worker_count):
        (self.port,) = reserve_ports(1)
        script_path = _BASELINE_DIRECTORY / "litserve_server.py"
        command = [sys.executable, script_path, self.port, model_path, device, worker_count]
        super().__init__(command, _create_environment(OPENBLAS_NUM_THREADS="1"))

    def is_ready(self):
        with contextlib.closing(HTTPConnection(HOST, self.port, timeout=_HTTP_TIMEOUT_S)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, HTTPException):
                return False
