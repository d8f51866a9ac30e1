"""HTTP tokens, origin checks and CURVE keys, against real daemons."""

import json
import stat
import subprocess

import pytest
import zmq

import fewsight
from fewsight.server.subprocess import FEWSIGHT_COMMAND, reserve_ports, start_daemon
from fewsight.transport.curve_auth import generate_keys, load_client_options
from tests.helpers.peers import create_http_client, get_labels, render_jpeg, wait_until

TOKEN, UPLOAD_TOKEN = "0123456789abcdef", "fedcba9876543210"
GEAR_JPEG = render_jpeg("gear")
PROTECTED_PATHS = [
    "/metrics",
    "/openapi.json",
    "/api/status",
    "/api/classes",
    "/api/stream",
    "/api/photo?path=gear/0.jpg",
]


def create_auth_header(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def key_directory(tmp_path_factory, cli):
    directory = tmp_path_factory.mktemp("auth") / "keys"
    cli("keys", directory, "--client", "door", "--client", "revoked")
    (directory / "allowed/revoked.public").unlink()
    return directory


@pytest.fixture(scope="module")
def secured_daemon(gallery, key_directory):
    tokens = {"FEWSIGHT_TOKEN": TOKEN, "FEWSIGHT_UPLOAD_TOKEN": UPLOAD_TOKEN}
    with start_daemon("--gallery", gallery, "--keys", key_directory, "--log-format", "json", env=tokens) as daemon:
        yield daemon


@pytest.mark.parametrize(
    "headers",
    [{}, create_auth_header("x" * 16), create_auth_header(TOKEN[:-1]), {"Cookie": f"fewsight={TOKEN}"}],
    ids=["missing", "wrong", "truncated", "token_as_cookie"],
)
def test_http_invalid_token_is_rejected(secured_daemon, headers):
    with create_http_client(secured_daemon, headers=headers) as client:
        assert {client.get(path).status_code for path in ["/", *PROTECTED_PATHS]} == {401}
        assert client.post("/api/identify", files={"photo": GEAR_JPEG}).status_code == 401
        assert client.delete("/api/classes/gear").status_code == 401
        assert (client.get("/readyz").json(), client.get("/healthz").status_code) == ({"ready": True}, 200)


def test_http_session_cookie_is_accepted_only_from_same_origin(secured_daemon):
    with create_http_client(secured_daemon, headers={"Host": "edge.example:5580"}) as client:
        assert client.get("/api/status", headers=create_auth_header(TOKEN)).status_code == 200
        cookie = client.post("/api/session", headers=create_auth_header(TOKEN)).headers["set-cookie"]
        assert {"httponly", "samesite=strict"} <= set(cookie.lower().split("; "))
        for origin, expected_status in [("http://edge.example:5580", 200), ("http://edge.example:81", 403)]:
            assert (
                client.get("/api/status", headers={"Cookie": cookie, "Origin": origin}).status_code == expected_status
            )


def test_http_upload_token_allows_only_identify(secured_daemon):
    headers = create_auth_header(UPLOAD_TOKEN) | {"Origin": "https://shop.example"}
    with create_http_client(secured_daemon, headers=headers) as client:
        response = client.post("/api/identify", files={"photo": GEAR_JPEG})
        assert (response.json()["label"], response.headers["access-control-allow-origin"]) == ("gear", "*")
        assert {client.get(path).status_code for path in PROTECTED_PATHS} == {403}
        assert client.post("/api/session").status_code == client.delete("/api/classes/gear").status_code == 403


def test_http_without_token_rejects_foreign_origin_and_host(mutable_gallery):
    foreign_headers = [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "other.example"},
        {"Host": "other.example", "Origin": "http://other.example"},
        {"Host": "127.0.0.1.other.example"},
    ]
    with start_daemon("--gallery", mutable_gallery) as daemon, create_http_client(daemon) as client:
        for headers in foreign_headers:
            assert {client.get(path, headers=headers).status_code for path in ["/", "/readyz", *PROTECTED_PATHS]} == {
                403
            }
            assert client.delete("/api/classes/gear", headers=headers).status_code == 403
        for host in ("localhost:5580", "[::1]:5580", "127.0.0.1"):
            assert client.get("/api/status", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200
        assert client.get("/api/photo?path=gear/0.jpg").headers["cross-origin-resource-policy"] == "same-origin"
    assert (mutable_gallery / "gear").is_dir()


def test_curve_unlisted_client_cannot_send_or_receive(secured_daemon, key_directory, tmp_path, cli):
    daemon = secured_daemon
    door_key, revoked_key = key_directory / "door.key", key_directory / "revoked.key"
    (foreign_key,) = generate_keys(tmp_path / "other", ["door"])
    with pytest.raises(fewsight.FewsightError, match="does not allow this key"):
        fewsight.Camera("revoked", daemon.lossless_endpoint, key=revoked_key)
    with pytest.raises(fewsight.FewsightError, match="does not allow this key"):
        fewsight.Subscriber(daemon.results_address, key=revoked_key)

    def connect_socket(socket_type, address, key):
        socket = context.socket(socket_type)
        for option, value in {"linger": 0, "sndtimeo": 0, **load_client_options(key)}.items():
            setattr(socket, option, value)
        socket.connect(address)
        return socket

    camera_name = "door\nsecond line"
    with (
        zmq.Context() as context,
        fewsight.Subscriber(daemon.results_address, events=False, timeout=20, key=door_key) as results,
    ):
        unlisted_keys = (None, revoked_key, foreign_key)
        senders = [connect_socket(zmq.PUSH, daemon.lossless_endpoint.partition(":")[2], key) for key in unlisted_keys]
        receivers = [connect_socket(zmq.SUB, daemon.results_address, key) for key in unlisted_keys]
        for sender, receiver in zip(senders, receivers, strict=True):
            receiver.subscribe(b"")
            sender.send_multipart([b"unlisted", b"\x80", GEAR_JPEG])
        (tmp_path / "gear.jpg").write_bytes(GEAR_JPEG)
        cli("publish", tmp_path / "gear.jpg", "--camera", camera_name, "--to", daemon.live_endpoint, "--key", door_key)
        result = next(results)
        assert (result["camera"], get_labels(result)) == (camera_name, ["gear"])
        assert not any(receiver.poll(100) for receiver in receivers)
        context.destroy()
    with create_http_client(daemon, headers=create_auth_header(TOKEN)) as client:
        assert client.get("/readyz").json()["frames"]["received"] == 1
    wait_until(lambda: "is online" in daemon.log_path.read_text())
    log_messages = [json.loads(line)["message"] for line in daemon.log_path.read_text().splitlines()]
    assert any(message.endswith(f"camera {camera_name} is online") for message in log_messages)
    assert any("rejected a client" in message for message in log_messages)


def test_curve_client_added_at_runtime_is_accepted(secured_daemon, key_directory):
    (key,) = generate_keys(key_directory, ["new"])
    assert {stat.S_IMODE(path.stat().st_mode) for path in (key, key_directory / "server.secret")} == {0o600}
    command = [*FEWSIGHT_COMMAND, "watch", "--results", secured_daemon.results_address, "--key", key, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch_process:
        assert "watching" in watch_process.stderr.readline()
        with fewsight.Camera("new", secured_daemon.lossless_endpoint, key=key) as camera:
            camera.send(GEAR_JPEG)
        assert any(json.loads(line)["camera"] == "new" for line in watch_process.stdout)
        watch_process.terminate()


def test_curve_daemon_connecting_to_camera_receives_frames(gallery, key_directory):
    endpoint, key = f"sub+connect:tcp://127.0.0.1:{reserve_ports(1)[0]}", key_directory / "door.key"
    with (
        start_daemon("--gallery", gallery, "--keys", key_directory, "--frames", endpoint) as daemon,
        fewsight.Subscriber(daemon.results_address, events=False, timeout=20, key=key) as results,
        fewsight.Camera("door", endpoint, key=key) as camera,
    ):
        assert camera.wait_for_daemon(20)
        camera.send(GEAR_JPEG)
        assert get_labels(next(results)) == ["gear"]


@pytest.mark.parametrize(
    ("options", "env", "remedy"),
    [
        (["--http", "0.0.0.0:0"], {}, "FEWSIGHT_TOKEN"),
        ([], {"FEWSIGHT_TOKEN": "short"}, "16 or more"),
        ([], {"FEWSIGHT_UPLOAD_TOKEN": TOKEN}, "different FEWSIGHT_TOKEN"),
        (["--frames", "sub+bind:tcp://*:0"], {}, "--keys"),
        (["--results", "tcp://0.0.0.0:0"], {}, "--trusted-network"),
        (["--frames", "imagezmq+bind:tcp://*:0"], {}, "imagezmq has no keys"),
    ],
)
def test_serve_unprotected_configuration_exits_with_remedy(gallery, cli, options, env, remedy):
    assert remedy in cli("serve", "--gallery", gallery, "--http", "127.0.0.1:0", *options, env=env, status=1).stderr
