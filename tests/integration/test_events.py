"""The event store through a real daemon: a crash, history, catch-up, corrections, counting lines and anomalies."""

import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

import fewsight
from fewsight.server.subprocess import start_daemon
from tests.golden.images import draw_image, draw_scene, encode_image, write_gallery
from tests.helpers.color_model import COLOR_MODEL_OPTIONS, create_color_recognizer
from tests.helpers.events import START_TIME
from tests.helpers.parts import SIZE, render_part, write_parts
from tests.helpers.peers import create_http_client, read_metric, wait_until

CONFIG = '[cameras.till]\nexpect = ["red"]\n[cameras.belt.lines]\nexit = [[160, 0], [160, 120]]\n'


def send_objects(daemon, camera_name, labels, start_time=START_TIME):
    """Each replaces the previous one, and the last stays in view."""
    with fewsight.Camera(camera_name, daemon.lossless_endpoint) as camera:
        for index, label in enumerate(label for label in labels for _ in range(2)):
            camera.send(encode_image(draw_image(label)), time=start_time + index / 2)


def read_sink_events(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list({event["id"]: event for event in map(json.loads, lines) if event["type"] == "event"}.values())


def read_stream_events(response, count):
    """Return the SSE id and the data of the next `count` events."""
    lines = (line.partition(": ") for line in response.iter_lines())
    pairs = (
        (previous[2], line[2])
        for previous, line in itertools.pairwise(lines)
        if (previous[0], line[0]) == ("data", "id")
    )
    return [(int(event_id), json.loads(data)) for data, event_id in itertools.islice(pairs, count)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A daemon after a `kill -9`, which found four objects at the till, the last of them still in view."""
    directory = tmp_path_factory.mktemp("events")
    gallery, state, sink_path = write_gallery(directory / "gallery"), directory / "state", directory / "events.jsonl"
    (directory / "config.toml").write_text(CONFIG)
    options = "--gallery", gallery, "--state", state, "--config", directory / "config.toml", "--sink", sink_path
    with start_daemon(*options, *COLOR_MODEL_OPTIONS) as daemon, create_http_client(daemon) as client:
        send_objects(daemon, "till", ["red", "yellow", "green", "red"])
        wait_until(lambda: len(read_sink_events(sink_path)) == 7)
        entries_before_kill = client.get("/api/events").json()
        wait_until(lambda: client.get(f"/api/events/{entries_before_kill[0]['id']}/picture").is_success)
        daemon.process.kill()
    shutil.rmtree(gallery / "green")
    with start_daemon(*options, *COLOR_MODEL_OPTIONS) as daemon, create_http_client(daemon) as client:
        wait_until(lambda: len(read_sink_events(sink_path)) == 8)
        yield SimpleNamespace(**locals())


def list_entries(site, **parameters):
    return site.client.get("/api/events", params=parameters).raise_for_status().json()


def test_serve_after_kill_keeps_history_ends_open_object_and_continues_numbers(site):
    recovered, *others = list_entries(site, camera="till")
    assert others == site.entries_before_kill[1:]
    assert others[0]["nearest_photos"][0]["label"] == "green"  # The class has since been deleted.
    assert recovered["id"] == site.entries_before_kill[0]["id"]
    assert (recovered["event"]["event"], recovered["event"]["reason"]) == ("left", "stopped")
    for entry in (recovered, *others):
        picture = site.client.get(f"/api/events/{entry['id']}/picture").content
        assert picture == Path(entry["event"]["picture"]).read_bytes()

    send_objects(site.daemon, "till", ["red"], START_TIME + 100)
    events = wait_until(lambda: (events := read_sink_events(site.sink_path))[8:] and events[:9])
    assert [event["number"] for event in events] == list(range(1, 10))
    assert events[8]["track"] > events[7]["track"] == 4


@pytest.mark.parametrize(
    ("parameters", "expected_labels"),
    [
        ({"label": ["red", "green"]}, ["red", "green", "red"]),
        ({"unknown": True}, [None]),
        ({"unexpected": True, "unknown": False}, ["green"]),
        ({"since": START_TIME + 1, "until": "2027-01-15T08:00:03Z"}, ["green", None]),
        ({"camera": "absent"}, []),
    ],
)
def test_events_route_with_filter_lists_matching_objects(site, parameters, expected_labels):
    entries = list_entries(site, **{"camera": "till", "until": START_TIME + 50} | parameters)
    assert [entry["event"]["label"] for entry in entries] == expected_labels


def test_events_route_link_header_pages_through_all_objects(site):
    pages, url = [], f"/api/events?camera=till&until={START_TIME + 50}&limit=3"
    while url:
        pages.append((response := site.client.get(url)).json())
        url = response.links.get("next", {}).get("url")
    expected = list_entries(site, camera="till", until=START_TIME + 50)
    assert pages == [expected[:3], expected[3:]]


@pytest.mark.parametrize(
    ("path", "status_code", "cause"),
    [
        ("events?since=teatime", 400, "cannot parse the time 'teatime'"),
        ("events?limit=0", 422, "limit"),
        (f"events?before={2**70}", 422, "before"),
        ("events/7", 404, "no event with id 7"),
        ("stream?after=x", 422, "after"),
    ],
)
def test_event_routes_invalid_request_gets_error_with_cause(site, path, status_code, cause):
    response = site.client.get(f"/api/{path}")
    assert response.status_code == status_code
    assert cause in response.json()["error"]


def test_stream_with_last_event_id_catches_up_and_continues_without_recognizer_events(site):
    recognizer = create_color_recognizer(site.gallery, state=site.state, camera="till")
    recognizer.recognize(draw_image("blue"), START_TIME + 200)
    recognizer.recognize(draw_image("blue"), START_TIME + 201)
    recognizer.finish()
    assert [entry["event"]["event"] for entry in list_entries(site, label="blue")] == ["left"]

    first_id = read_sink_events(site.sink_path)[0]["id"]
    with site.client.stream("GET", "/api/stream?after=0", headers={"Last-Event-ID": str(first_id)}) as response:
        send_objects(site.daemon, "door", ["red"])
        _, *expected = wait_until(lambda: "door" in str(events := read_sink_events(site.sink_path)) and events)
        assert read_stream_events(response, len(expected)) == [(event["id"], event) for event in expected]
    assert "blue" not in [event["label"] for event in expected]


def test_correction_route_enrolls_crop_and_undo_removes_it(site):
    def identify_label():
        return site.client.post("/api/identify", files={"photo": encode_image(draw_image("yellow"))}).json()["label"]

    (entry,) = list_entries(site, unknown=True, camera="till")
    url = f"/api/events/{entry['event']['id']}/correction"
    corrected = site.client.put(url, json={"label": "Pink Lady"}).raise_for_status().json()
    assert (corrected["correction"]["label"], corrected["correction"]["enrolled"]) == ("Pink Lady", True)
    assert corrected | {"correction": None} == entry
    assert (identify_label(), list_entries(site, corrected=True, label="Pink Lady")) == ("Pink Lady", [corrected])
    assert site.client.delete(url).status_code == 204
    assert (identify_label(), site.client.get(f"/api/events/{entry['id']}").json()) == (None, entry)


def test_counting_line_crossing_reaches_sink_store_and_metrics(site):
    assert (
        'fewsight_crossings_total{camera="belt",direction="backward",line="exit"} 0' in site.client.get("/metrics").text
    )
    with fewsight.Camera("belt", site.daemon.lossless_endpoint) as camera:
        for index, x in enumerate(range(10, 260, 10)):
            box = (x, 30, x + 50, 80)
            camera.send(encode_image(draw_scene([("red", box)], (320, 120))), time=START_TIME + index / 10, boxes=[box])
    (crossed,) = wait_until(
        lambda: [event for event in read_sink_events(site.sink_path) if event["event"] == "crossed"]
    )
    expected = {"camera": "belt", "line": "exit", "direction": "forward", "label": "red"}
    assert crossed.items() >= expected.items()
    assert site.client.get("/api/crossings", params={"since": START_TIME}).json() == [expected | {"count": 1}]
    assert read_metric(site.daemon, "crossings_total", line="exit", direction="forward") == 1


def test_station_anomaly_in_one_view_is_stored_with_heat_map_and_can_be_accepted(tmp_path, rng):
    def read_image(url):
        return cv2.imdecode(np.frombuffer(client.get(url).raise_for_status().content, np.uint8), cv2.IMREAD_COLOR)

    def is_upload_anomalous(**fields):
        response = client.post("/api/identify", files={"photo": encode_image(images["side"])}, data=fields)
        return response.json()["objects"][0].get("anomalous")

    write_parts(tmp_path / "gallery/disc", 3, np.random.default_rng(0))
    (config_path := tmp_path / "config.toml").write_text('[stations.booth]\ncameras = ["top", "side"]')
    images = {"top": render_part(rng), "side": render_part(rng, is_scratched=True)}
    options = "--gallery", tmp_path / "gallery", "--config", config_path, "--inspect", "--miss-cost", "0.1"
    with start_daemon(*options) as daemon, create_http_client(daemon) as client:
        for step, boxes in enumerate([None, None, [], []]):
            for camera_name, image in images.items():
                with fewsight.Camera(camera_name, daemon.lossless_endpoint) as camera:
                    camera.send(encode_image(image), time=START_TIME + step, boxes=boxes)
        wait_until(lambda: read_metric(daemon, "anomalies_total", camera="booth") == 1)
        (entry,) = client.get("/api/events?anomalous=true&rejected=true").json()
        assert [entry["event"]["views"][name]["anomalous"] for name in images] == [False, True]
        assert client.get("/api/events?anomalous=false").json() == []
        url = f"/api/events/{entry['id']}"
        crop, heat_map = read_image(f"{url}/picture"), read_image(f"{url}/heat-map")
        assert crop.shape == heat_map.shape == (SIZE, SIZE, 3)
        assert cv2.absdiff(crop, images["side"]).max() < 50 < cv2.absdiff(crop, heat_map).max()

        assert (is_upload_anomalous(), is_upload_anomalous(inspect=False)) == (True, None)
        assert client.put(f"{url}/correction", json={"label": "disc"}).json()["correction"]["enrolled"]
        assert is_upload_anomalous() is False
