"""Downloading part of a safetensors file, from a local server that can fail in the ways that real ones do."""

import hashlib
import json
import logging
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import close_session, constants

from fewsight import FewsightError
from fewsight.inference.partial_download import TensorSelection, download_tensors

TENSOR_BYTES = 400_000
TENSORS = {
    name: np.random.default_rng(seed).random(TENSOR_BYTES // 4, np.float32)
    for seed, name in enumerate(["text.a", "vision.a", "vision.b", "zoom.a"])
}
REMOTE_FILE = safetensors.numpy.save(TENSORS)
SELECTED_BYTES = 2 * TENSOR_BYTES
MAX_HEADER_BYTES = 1000


def compute_expected_digest():
    """The digests in the source depend on this layout of the file."""
    entries = {
        name: {"data_offsets": [start, start + TENSOR_BYTES], "dtype": "F32", "shape": [TENSOR_BYTES // 4]}
        for name, start in (("vision.a", 0), ("vision.b", TENSOR_BYTES))
    }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    content = struct.pack("<Q", len(header)) + header + TENSORS["vision.a"].tobytes() + TENSORS["vision.b"].tobytes()
    return hashlib.sha256(content).hexdigest()[:32]


SELECTION = TensorSelection("maker/net", "a" * 40, "vision.", compute_expected_digest())


class HubHandler(BaseHTTPRequestHandler):
    """Redirects to a second path, as the hub does. Each of the server's `body_limits` cuts one response short."""

    def do_GET(self):
        server = self.server
        if self.path != "/cdn":
            is_found = self.path == f"/maker/net/resolve/{SELECTION.revision}/model.safetensors"
            self.send_response(302 if is_found else 404)
            self.send_header("Location", "/cdn")
            self.end_headers()
            return
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = server.content[start : last + 1] if server.supports_ranges else server.content
        self.send_response(206 if server.supports_ranges else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if start > MAX_HEADER_BYTES and server.body_limits:
            body = body[: server.body_limits.pop(0)]
        server.sent_bytes += len(body)
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.content, server.supports_ranges, server.body_limits, server.sent_bytes = REMOTE_FILE, True, [], 0
        server.handle_error = lambda *_: None  # The client closes a response that is longer than its range.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url_template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        close_session()  # The client reads the proxy settings when it is created.
        yield server
        close_session()
        server.shutdown()


def assert_download_succeeds():
    actual = safetensors.numpy.load_file(download_tensors(SELECTION))
    np.testing.assert_equal(actual, {name: TENSORS[name] for name in ("vision.a", "vision.b")})


def test_download_tensors_concurrent_calls_fetch_selection_once(hub, caplog):
    with caplog.at_level(logging.INFO), ThreadPoolExecutor(3) as executor:
        assert len(set(executor.map(download_tensors, [SELECTION] * 3))) == 1
    assert_download_succeeds()
    assert SELECTED_BYTES < hub.sent_bytes < SELECTED_BYTES + MAX_HEADER_BYTES
    assert "downloaded 100%" in caplog.text


def test_download_tensors_broken_connections_resume_without_repeating_bytes(hub):
    hub.body_limits = [100_001, 200_000, 0, 50_000]
    with pytest.raises(FewsightError, match="The same command resumes"):
        download_tensors(SELECTION)
    assert_download_succeeds()
    assert hub.sent_bytes < SELECTED_BYTES + 2 * MAX_HEADER_BYTES


@pytest.mark.parametrize("suffix", [".safetensors", ".incomplete"])
@pytest.mark.parametrize("content", [b"", b"short", bytes(5000), bytes(2 * SELECTED_BYTES)], ids=len)
def test_download_tensors_damaged_file_is_replaced(hub, suffix, content):
    path = download_tensors(SELECTION)
    path.unlink()
    path.with_suffix(suffix).write_bytes(content)
    assert_download_succeeds()


def test_download_tensors_server_without_ranges_succeeds(hub):
    hub.supports_ranges = False
    assert_download_succeeds()


@pytest.mark.parametrize(
    ("content", "repository", "message"),
    [
        pytest.param(REMOTE_FILE[:-500_000] + bytes(500_000), "maker/net", "wrong checksum", id="altered"),
        pytest.param(REMOTE_FILE[:-500_000], "maker/net", "the response ends at byte", id="truncated"),
        pytest.param(b"<html>Sign in to the network</html>", "maker/net", "not a safetensors file", id="portal"),
        pytest.param(REMOTE_FILE, "maker/missing", "HTTP 404", id="missing"),
    ],
)
def test_download_tensors_bad_response_names_cause(hub, tmp_path, content, repository, message):
    hub.content = content
    with pytest.raises(FewsightError, match=message):
        download_tensors(SELECTION._replace(repository=repository))
    assert not list(tmp_path.rglob("*.safetensors"))
