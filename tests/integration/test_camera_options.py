"""The detector of an upload, and a camera's lines and miss cost, through the HTTP API."""

import pytest

import fewsight
from fewsight.server.subprocess import start_daemon
from tests.golden.images import draw_image, draw_scene, encode_image
from tests.helpers.color_model import COLOR_MODEL_OPTIONS
from tests.helpers.peers import create_http_client

TIMEOUT_S = 20


@pytest.fixture(scope="module")
def daemon(color_gallery):
    with start_daemon("--gallery", color_gallery, *COLOR_MODEL_OPTIONS) as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with create_http_client(daemon) as client:
        yield client


def post_identify(client, image, **fields):
    return client.post("/api/identify", files={"photo": encode_image(image)}, data=fields)


def test_identify_with_find_motion_classifies_whole_image_with_hint(client):
    body = post_identify(client, draw_image("red"), find="motion").json()
    assert (body["label"], "--find objects" in body["warning"]) == ("red", True)
    assert "warning" not in post_identify(client, draw_image("red")).json()


def test_identify_with_find_of_file_is_rejected(client):
    response = post_identify(client, draw_image("red"), find="detector.onnx")
    assert (response.status_code, "find" in response.json()["error"]) == (422, True)


def test_identify_keeps_unknown_object_only_when_asked(client):
    group_counts = []
    for fields in ({}, {"keep_unknowns": "true"}):
        post_identify(client, draw_image("cyan"), **fields).raise_for_status()
        group_counts.append(client.get("/api/status").json()["unknown_groups"])
    assert group_counts == [0, 1]


def test_update_camera_lines_and_miss_cost_apply_to_that_camera(daemon, client):
    update = {"lines": {"exit": [[80, 0], [80, 120]]}, "miss_cost": 1e12}
    client.patch("/api/cameras", params={"camera": "belt"}, json=update).raise_for_status()
    with (
        fewsight.Subscriber(daemon.results_address, results=False, timeout=TIMEOUT_S) as events,
        fewsight.Camera("belt", daemon.lossless_endpoint) as camera,
    ):
        for index, x in enumerate(range(4, 116, 4)):
            box = (x, 40, x + 40, 80)
            camera.send(draw_scene([("red", box)]), time=index / 25, boxes=[box])
        event = next(event for event in events if event["event"] == "crossed")
    assert [event[key] for key in ("line", "direction", "label", "nearest")] == ["exit", "forward", None, "red"]
    (camera_info,) = client.get("/api/status").json()["cameras"]
    assert {key: camera_info[key] for key in update} == update
    assert post_identify(client, draw_image("red")).json()["label"] == "red"


@pytest.mark.parametrize(
    ("update", "message"),
    [({"lines": {"exit": [[5, 5], [5, 5]]}}, "two different points"), ({"miss_cost": 0}, "miss_cost")],
    ids=["line", "miss_cost"],
)
def test_update_camera_invalid_value_is_rejected(client, update, message):
    response = client.patch("/api/cameras", params={"camera": "belt"}, json=update)
    assert (response.is_client_error, message in response.json()["error"]) == (True, True)
