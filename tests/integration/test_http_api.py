"""The HTTP API, and changes to the gallery of a running daemon."""

import base64
import json
import shutil
import socket
from pathlib import Path
from urllib.parse import quote

import cv2
import numpy as np
import pytest

import fewsight
import fewsight.web
from fewsight.config.limits import MAX_UPLOAD_BYTES
from fewsight.demo.synthetic_images import render_object
from fewsight.server.subprocess import start_daemon
from tests.helpers.peers import create_http_client, get_labels, read_metric, render_jpeg, run_periodically, wait_until

GEAR, STAR, PENCIL = map(render_jpeg, ("gear", "star", "pencil"))
DIE_AND_BOLT_IMAGE = np.hstack([render_object(name, np.random.default_rng(1)) for name in ("die", "bolt")])
DIE_AND_BOLT = cv2.imencode(".png", DIE_AND_BOLT_IMAGE)[1].tobytes()
DIE_BOX, BOLT_BOX, OUTSIDE_BOX = "0,0,320,240", "[320, 0, 640, 240]", "700,0,800,100"
NORMALIZED_BOX = "0.05,0.05,0.95,0.95"


@pytest.fixture(scope="module")
def gallery_directory(gallery, tmp_path_factory):
    return shutil.copytree(gallery, tmp_path_factory.mktemp("api") / "gallery")


@pytest.fixture(scope="module")
def daemon(gallery_directory):
    with start_daemon("--gallery", gallery_directory) as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with create_http_client(daemon) as client:
        yield client


def post_identify(client, *images, box=()):
    files = [("photo", (f"{index}.jpg", image)) for index, image in enumerate(images)]
    return client.post("/api/identify", files=files, data={"box": box})


def identify_label(client, image, box=()):
    return post_identify(client, image, box=box).raise_for_status().json()["label"]


def get_class_url(label):
    # Dots are escaped too, because the client would resolve `..` itself.
    return f"/api/classes/{quote(label, safe='').replace('.', '%2E')}"


def enroll_class(client, label, object_name):
    files = [("photos", render_jpeg(object_name, seed)) for seed in range(3)]
    return client.post(f"{get_class_url(label)}/photos", files=files).raise_for_status().json()


def decode_image(content):
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)


def get_image_size(content):
    return decode_image(content).shape[1::-1]


def assert_error(response, status_code, message):
    assert (response.status_code, message in response.json()["error"]) == (status_code, True), response.text


def test_identify_is_independent_of_other_uploads_and_stores_nothing(client, recognizer):
    first_body = post_identify(client, GEAR).json()
    assert (first_body["label"], identify_label(client, STAR)) == ("gear", None)
    assert post_identify(client, GEAR).json() == first_body
    (expected,) = recognizer.recognize_still(decode_image(GEAR))
    assert first_body["objects"][0]["unknown_score"] == pytest.approx(expected.unknown_score, abs=1e-3)
    assert client.get("/api/unknowns").json() == []


def test_identify_with_box_classifies_only_that_part(client):
    assert [identify_label(client, DIE_AND_BOLT, box) for box in (DIE_BOX, BOLT_BOX)] == ["die", "bolt"]


def test_identify_repeated_box_returns_one_object_each(client):
    body = post_identify(client, DIE_AND_BOLT, box=[DIE_BOX, BOLT_BOX]).json()
    assert (get_labels(body), body.keys()) == (["die", "bolt"], {"label", "objects"})


@pytest.mark.parametrize(
    ("images", "boxes", "expected_labels"),
    [
        pytest.param([GEAR, STAR, render_jpeg("die")], [], ["gear", None, "die"], id="no_box"),
        pytest.param([DIE_AND_BOLT, GEAR], [DIE_BOX], ["die", "gear"], id="shared_box"),
        pytest.param([DIE_AND_BOLT] * 2 + [GEAR], [BOLT_BOX, DIE_BOX, ""], ["bolt", "die", "gear"], id="paired_boxes"),
    ],
)
def test_identify_repeated_photo_returns_one_result_each(client, images, boxes, expected_labels):
    body = post_identify(client, *images, box=boxes).json()
    assert [result["label"] for result in body["results"]] == get_labels(body) == expected_labels


def test_identify_one_box_outside_image_is_skipped_with_warning(client):
    body = post_identify(client, DIE_AND_BOLT, box=[OUTSIDE_BOX, BOLT_BOX]).json()
    assert get_labels(body) == ["bolt"]
    assert "skipped 1 of 2 boxes" in body["warning"]


@pytest.mark.parametrize(
    ("images", "boxes", "message"),
    [
        pytest.param([b"text"], [], "cannot decode", id="not_an_image"),
        pytest.param([GEAR[:900]], [], "cut short", id="truncated"),
        pytest.param([GEAR, b"text"], [], "1.jpg: cannot decode", id="second_image_invalid"),
        pytest.param([GEAR], ["1,2,3"], "x0,y0,x1,y1", id="three_coordinates"),
        pytest.param([GEAR], ["a"], "x0,y0,x1,y1", id="text_box"),
        pytest.param([GEAR], [NORMALIZED_BOX], "must be in pixels", id="normalized_box"),
        pytest.param([GEAR], [OUTSIDE_BOX] * 2, "no area inside", id="all_boxes_outside"),
        pytest.param([GEAR] * 3, [DIE_BOX] * 2, "2 box fields do not match 3 photos", id="count_mismatch"),
    ],
)
def test_identify_invalid_upload_is_rejected_with_cause(client, images, boxes, message):
    assert_error(post_identify(client, *images, box=boxes), 400, message)


def test_upload_over_limit_is_rejected_before_body_is_sent(daemon, client):
    with socket.create_connection(("127.0.0.1", daemon.http_port), timeout=20) as connection:
        head = "POST /api/identify HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\n"
        connection.sendall(f"{head}Content-Length: {MAX_UPLOAD_BYTES + 1}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    chunks = iter([b" " * 2**19] * 3)  # Without Content-Length.
    assert_error(client.put("/api/dial", content=chunks, headers={"Content-Type": "application/json"}), 413, "limit")


def test_class_add_rename_remove_and_undo_take_effect_at_once(client, gallery_directory):
    def read_class_files():
        return {path: path.read_bytes() for path in (gallery_directory / "pencil").iterdir()}

    label = "é <b>?#%"
    image_paths = enroll_class(client, label, "pencil")["photos"]
    assert identify_label(client, PENCIL) == label
    assert get_image_size(client.get("/api/photo", params={"path": image_paths[0], "side": 80}).content) == (80, 60)
    assert_error(client.patch(get_class_url(label), json={"label": "gear"}), 400, "already")
    client.patch("/api/cameras?camera=pens", json={"expect": [label]}).raise_for_status()
    client.patch(get_class_url(label), json={"label": "pencil"}).raise_for_status()
    assert identify_label(client, PENCIL) == "pencil"
    original_files = read_class_files()

    image_removal = client.delete("/api/classes/pencil", params={"photo": f"pencil/{min(original_files).name}"}).json()
    class_removal = client.delete("/api/classes/pencil").json()
    assert identify_label(client, PENCIL) is None
    assert client.get("/api/removals").json() == [class_removal, image_removal]
    for removal in (class_removal, image_removal):
        client.post(f"/api/removals/{removal['id']}/undo").raise_for_status()
    assert read_class_files() == original_files
    assert identify_label(client, PENCIL) == "pencil"
    assert_error(client.post(f"/api/removals/{class_removal['id']}/undo"), 404, "no removal")
    client.delete("/api/classes/pencil").raise_for_status()


def test_permanent_deletion_bypasses_trash_and_purge_prevents_undo(client, gallery_directory):
    first_path, *_ = enroll_class(client, "pencil", "pencil")["photos"]
    removal = client.delete("/api/classes/pencil", params={"photo": first_path}).json()
    assert client.delete(f"/api/removals/{removal['id']}").status_code == 204
    assert_error(client.post(f"/api/removals/{removal['id']}/undo"), 404, "no removal")
    removals = client.get("/api/removals").json()
    assert client.delete("/api/classes/pencil", params={"permanent": True}).status_code == 204
    assert (identify_label(client, PENCIL), client.get("/api/removals").json()) == (None, removals)
    assert not (gallery_directory / "pencil").exists()


@pytest.mark.parametrize(
    ("second_file", "box", "message"),
    [
        pytest.param(("notes.txt", b"text"), [], "notes.txt", id="not_an_image"),
        pytest.param(GEAR, [DIE_BOX, NORMALIZED_BOX], "must be in pixels", id="normalized_box"),
        pytest.param(GEAR, [DIE_BOX, OUTSIDE_BOX], "no area inside", id="outside_box"),
    ],
)
def test_add_images_with_one_invalid_adds_none(client, gallery_directory, second_file, box, message):
    files = [("photos", GEAR), ("photos", second_file)]
    assert_error(client.post("/api/classes/nut/photos", files=files, data={"box": box}), 400, message)
    assert not (gallery_directory / "nut").exists()


@pytest.mark.parametrize(
    "label",
    ["../outside", "..\\outside", "ABSOLUTE", ".hidden", "a\0b", " a", "x" * 300, ".."],
    ids=lambda label: repr(label[:12]),
)
def test_class_routes_unsafe_label_is_rejected_and_changes_no_file(client, gallery_directory, label):
    label = label.replace("ABSOLUTE", str(gallery_directory.with_name("outside")))
    original_paths = sorted(gallery_directory.parent.rglob("*"))
    add_response = client.post(f"{get_class_url(label)}/photos", files={"photos": GEAR})
    remove_response = client.delete(get_class_url(label))
    if "/" in label:  # The server decodes %2F before routing, so only a JSON body can carry such a label.
        assert_error(add_response, 404, "Not Found")
        assert_error(remove_response, 404, "Not Found")
    else:
        assert_error(add_response, 400, "not a valid directory name")
        assert_error(remove_response, 404, "no class named")
    status_code, message = (422, "body.label") if len(label) > 256 else (400, "not a valid directory name")
    assert_error(client.patch("/api/classes/gear", json={"label": label}), status_code, message)
    assert sorted(gallery_directory.parent.rglob("*")) == original_paths


def test_file_routes_path_traversal_to_existing_file_is_not_found(client, gallery_directory):
    outside_path = gallery_directory.with_name("outside.jpg")
    outside_path.write_bytes(GEAR)
    assert_error(client.delete("/api/classes/gear", params={"photo": "gear/../../outside.jpg"}), 404, "has no image")
    for path in ("../outside.jpg", str(outside_path)):
        assert_error(client.get("/api/photo", params={"path": path}), 404, "no such image")
    assert outside_path.exists()

    assert (Path(fewsight.web.__file__).parent / "console/../auth.py").is_file()
    assert client.get("/console/index.html").status_code == 200
    assert_error(client.get("/console/%2E%2E/auth.py"), 404, "no such file")


def test_unknown_object_is_listed_with_previews_and_can_be_enrolled(daemon, client):
    camera_name = 'till "1"\n'
    with fewsight.Camera(camera_name, daemon.lossless_endpoint) as camera:
        for index, jpeg in enumerate([STAR] * 5 + [GEAR] * 5):
            camera.send(jpeg, time=index / 5)
    (group,) = wait_until(lambda: client.get("/api/unknowns").json())
    assert get_image_size(client.get(f"/api/unknowns/{group['id']}/crops/0").content) == (256, 192)
    wait_until(lambda: read_metric(daemon, "frames_processed_total", camera=camera_name) == 10)
    assert read_metric(daemon, "objects_total", verdict="unknown") == 1
    wait_until(lambda: len(client.get("/api/events").json()) == 2)
    gear, star = client.get("/api/events").json()
    assert (star["event"]["label"], star["event"]["event"], gear["event"]["label"]) == (None, "left", "gear")
    assert gear["nearest_photos"][0]["photo"].startswith("gear/")
    assert gear["nearest_photos"][0]["likeness"] > 0.5 > star["nearest_photos"][0]["likeness"]
    assert get_image_size(client.get(f"/api/events/{star['id']}/picture").content) == (256, 192)

    (preview,) = client.get("/api/views", params={"camera": [camera_name, "absent"], "side": 160}).json()
    assert (get_labels(preview), get_image_size(base64.b64decode(preview["jpeg"]))) == (["gear"], (160, 120))
    assert get_image_size(client.get(f"/api/frames/{preview['id']}").content) == (320, 240)
    assert client.get("/api/views", params={"camera": camera_name, "have": preview["id"]}).json() == []

    client.post(f"/api/unknowns/{group['id']}/name", json={"label": "star"}).raise_for_status()
    assert identify_label(client, STAR) == "star"
    assert_error(client.delete(f"/api/unknowns/{group['id']}"), 404, "no group")
    client.delete("/api/classes/star").raise_for_status()
    assert all(line.startswith("fewsight: ") for line in daemon.log_path.read_text().splitlines())


def test_event_stream_with_stalled_reader_blocks_neither_results_nor_other_readers(daemon, client):
    with (
        socket.create_connection(("127.0.0.1", daemon.http_port)) as stalled_connection,
        client.stream("GET", "/api/stream") as stream,
        fewsight.Subscriber(daemon.results_address, cameras="streamed", events=False, timeout=20) as results,
        fewsight.Camera("streamed", daemon.lossless_endpoint) as camera,
    ):
        stalled_connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        stalled_connection.sendall(b"GET /api/stream?results=true HTTP/1.1\r\nHost: localhost\r\n\r\n")
        messages = (
            json.loads(line.removeprefix("data: ")) for line in stream.iter_lines() if line.startswith("data: ")
        )
        for _ in range(300):
            camera.send(GEAR)
            assert get_labels(next(results)) == ["gear"]
        event = next(
            message for message in messages if (message["type"], message.get("camera")) == ("event", "streamed")
        )
        assert event["label"] == "gear"


def test_gallery_changes_on_disk_take_effect_without_losing_frames(daemon, client, gallery_directory):
    def get_live_labels():
        return get_labels(client.get("/api/views?camera=live").json()[0])

    def get_warning_kinds():
        return {warning["kind"] for warning in client.get("/api/warnings").json()}

    sent_seqs, moved_directory = [], gallery_directory.with_name("moved")
    with (
        fewsight.Camera("live", daemon.lossless_endpoint) as camera,
        run_periodically(lambda: sent_seqs.append(camera.send(STAR))),
    ):
        wait_until(lambda: client.get("/api/views?camera=live").json())
        for label in ("star", "copying"):
            (gallery_directory / label).mkdir()
        (gallery_directory / "copying/0.jpg").write_bytes(GEAR[:2000])
        (gallery_directory / "star/0.jpg").write_bytes(render_jpeg("star", 1))
        wait_until(lambda: get_live_labels() == ["star"])
        assert "unreadable" in get_warning_kinds()
        shutil.copy(gallery_directory / "gear/0.jpg", gallery_directory / "copying/0.jpg")
        wait_until(lambda: "misfiled" in get_warning_kinds())

        gallery_directory.rename(moved_directory)
        wait_until(lambda: "not loaded" in get_warning_kinds())
        assert (get_live_labels(), read_metric(daemon, "gallery_stale")) == (["star"], 1)
        for label in ("star", "copying"):
            shutil.rmtree(moved_directory / label)
        moved_directory.rename(gallery_directory)
        wait_until(lambda: get_live_labels() == [None] and "not loaded" not in get_warning_kinds())
    wait_until(lambda: read_metric(daemon, "frames_processed_total", camera="live") == len(sent_seqs))
    assert read_metric(daemon, "frames_bad_total", camera="live") == 0


def test_runtime_settings_persist_across_restart_until_config_changes(tmp_path, gallery):
    def start_with_camera_config(camera_config):
        (tmp_path / "config.toml").write_text(f"[cameras.shelf]\n{camera_config}")
        return start_daemon("--gallery", gallery, "--state", tmp_path / "state", "--config", tmp_path / "config.toml")

    def classify_shelf(daemon):
        with (
            fewsight.Subscriber(daemon.results_address, events=False, timeout=20) as results,
            fewsight.Camera("shelf", daemon.lossless_endpoint) as camera,
        ):
            camera.send(DIE_AND_BOLT_IMAGE)
            objects = next(results)["objects"]
        return [(tracked.get("region"), tracked["label"], tracked["unexpected"]) for tracked in objects]

    url, regions = "/api/cameras?camera=shelf", {"a": {"box": [0, 0, 320, 240]}, "b": {"box": [320, 0, 640, 240]}}
    with start_with_camera_config('expect = ["gear"]') as daemon, create_http_client(daemon) as client:
        assert len(classify_shelf(daemon)) == 1
        assert_error(client.patch(url, json={"regions": {"a": {"box": [9, 9, 1, 1]}}}), 400, "x0 < x1")
        client.patch(url, json={"regions": regions, "expect": ["die"]}).raise_for_status()
        assert classify_shelf(daemon) == [("a", "die", False), ("b", "bolt", True)]
        client.put("/api/dial", json={"miss_cost": 1e9}).raise_for_status()
        assert [label for _, label, _ in classify_shelf(daemon)] == [None, None]
        client.put("/api/dial", json={"miss_cost": 1.5}).raise_for_status()
    with start_with_camera_config('expect = ["bolt"]') as daemon, create_http_client(daemon) as client:
        assert classify_shelf(daemon) == [("a", "die", True), ("b", "bolt", False)]
        assert client.get("/api/status").json()["miss_cost"] == 1.5


def test_empty_gallery_classifies_all_as_unknown_until_it_has_a_class(tmp_path):
    with start_daemon("--gallery", tmp_path) as daemon, create_http_client(daemon) as client:
        (tracked_object,) = post_identify(client, GEAR).json()["objects"]
        assert (tracked_object["unknown"], tracked_object["nearest"], tracked_object["candidates"]) == (True, None, [])
        enroll_class(client, "_empty", "die")
        assert (post_identify(client, render_jpeg("die")).json()["objects"], identify_label(client, GEAR)) == ([], None)
        enroll_class(client, "gear", "gear")
        assert identify_label(client, GEAR) == "gear"
        client.delete("/api/classes/gear").raise_for_status()
        assert (identify_label(client, GEAR), client.get("/api/warnings").json()) == (None, [])


def test_openapi_and_metrics_describe_running_daemon(daemon, client):
    paths = client.get("/openapi.json").json()["paths"]
    assert {"/api/identify", "/api/trigger", "/api/stream", "/api/classes/{label}/photos"} <= paths.keys()
    identify_label(client, GEAR)
    assert read_metric(daemon, "model_info", provider=daemon.get_status()["provider"]) == 1
    assert read_metric(daemon, "stage_seconds_count", stage="embed") > 0
    assert read_metric(daemon, "latency_seconds_count") == read_metric(daemon, "frames_processed_total")
