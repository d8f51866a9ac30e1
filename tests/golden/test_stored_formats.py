"""Files written by 0.2.0 open whole: each stored value is read back through a released interface."""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import sqlite3

import numpy as np
import pytest

import fewsight

from . import stored_data
from .images import draw_image, draw_scene, write_gallery
from .processes import TIMEOUT_S, connect_clients, run_commands, start_daemon
from .snapshot import DATA_DIRECTORY, describe_value

EXPECTED_VALUES = json.loads(stored_data.EXPECTED_VALUES_PATH.read_text())
STORED_KEY_PATH = DATA_DIRECTORY / "keys" / "door.key"
GROUP_COLUMNS = ("id", "sightings", "first_seen", "last_seen", "camera", "nearest")


@pytest.fixture(scope="module")
def gallery_directory(tmp_path_factory):
    return write_gallery(tmp_path_factory.mktemp("gallery"))


@pytest.fixture(scope="module")
def stored_groups(tmp_path_factory):
    """The rows of the stored database, read with SQL, each with its `jpegs`, best first."""
    state_directory = stored_data.copy_state(tmp_path_factory.mktemp("copy") / "state")
    with contextlib.closing(sqlite3.connect(state_directory / "unknowns.sqlite")) as database:
        rows = database.execute(f"SELECT {', '.join(GROUP_COLUMNS)} FROM groups ORDER BY sightings DESC, id").fetchall()
        crop_query = "SELECT jpeg FROM crops WHERE group_id = ? ORDER BY quality DESC, id DESC"
        jpegs = {row[0]: [jpeg for (jpeg,) in database.execute(crop_query, row[:1])] for row in rows}
    assert [(row[1], len(jpegs[row[0]])) for row in rows] == [(2, 2), (1, 1)]
    return [dict(zip(GROUP_COLUMNS, row, strict=True), jpegs=jpegs[row[0]]) for row in rows]


@pytest.fixture(scope="module")
def deployment_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("deployment")


@pytest.fixture(scope="module")
def upgraded_daemon(deployment_directory):
    """A daemon on the stored config, state and keys, and on the gallery as it was when the state was recorded."""
    options = stored_data.create_deployment(deployment_directory)
    (deployment_directory / "gallery" / "blue" / "2.png").unlink()
    stored_data.copy_state(deployment_directory / "state")
    with start_daemon(
        *options, "--keys", shutil.copytree(DATA_DIRECTORY / "keys", deployment_directory / "keys")
    ) as daemon:
        yield daemon


def create_configured_recognizer(directory, camera):
    stored_data.create_deployment(directory)
    options = {"config": directory / "config.toml", "camera": camera}
    return fewsight.Recognizer(directory / "gallery", stored_data.EMBEDDER_PATH, **options)


@pytest.mark.parametrize("file_name", EXPECTED_VALUES["embeddings"])
def test_embedding_model_from_release_gives_recorded_embeddings(gallery_directory, file_name):
    embeddings = stored_data.compute_embeddings(gallery_directory, DATA_DIRECTORY / file_name)
    np.testing.assert_allclose(embeddings, EXPECTED_VALUES["embeddings"][file_name], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("file_name", EXPECTED_VALUES["pair_probabilities"])
def test_similarity_head_from_release_gives_recorded_probabilities(file_name):
    probabilities = stored_data.compute_pair_probabilities(DATA_DIRECTORY / file_name)
    np.testing.assert_allclose(probabilities, EXPECTED_VALUES["pair_probabilities"][file_name], rtol=1e-2)


def test_calibrator_from_release_gives_recorded_scores(gallery_directory):
    scores = stored_data.compute_calibrated_scores(gallery_directory, stored_data.CALIBRATOR_PATH)
    np.testing.assert_allclose(scores, EXPECTED_VALUES["calibrated_scores"], rtol=0.03)


def test_detector_model_from_release_gives_scaled_boxes_and_its_classes(tmp_path):
    objects = create_configured_recognizer(tmp_path, "aisle").recognize(draw_image("red", size=(192, 128)))
    assert [(tuple(item.box), item.found_as.label, item.found_as.probability) for item in objects] == [
        ((0, 0, 64, 64), "red", 0.75),
        ((96, 32, 160, 96), "green", 0.625),
    ]


def test_config_with_ignore_polygon_hides_motion_inside_it(tmp_path):
    recognizer = create_configured_recognizer(tmp_path, "belt")
    for scene in [draw_scene([])] * 3 + [draw_scene([("red", (10, 30, 60, 80)), ("blue", (100, 30, 150, 80))])] * 10:
        objects = recognizer.recognize(scene)
    assert [tracked_object.nearest for tracked_object in objects] == ["blue"]


def test_config_from_release_sets_every_camera_station_and_sink(tmp_path):
    with start_daemon(*stored_data.create_deployment(tmp_path)) as daemon:
        status = daemon.get_json("/api/status")
        with fewsight.Subscriber(
            daemon.addresses["results"], cameras=["replay"], events=False, timeout=TIMEOUT_S
        ) as results:
            first_result = next(results)
            # A late frame shifts the timeline, so any pair at the configured rate will do.
            pairs = itertools.pairwise(itertools.islice(results, 20))
            assert any(second["time"] - first["time"] == pytest.approx(1 / 4, abs=0.02) for first, second in pairs)
        daemon.stop()
    cameras = {camera["camera"]: camera for camera in status["cameras"]}
    assert cameras.keys() == {"gate", "shelf", "belt", "aisle", "replay", "unplugged", "top", "side"}
    assert (cameras["gate"]["expect"], cameras["gate"]["size_limits"]) == (["red", "green"], {"red": [50, 80]})
    assert cameras["shelf"]["regions"]["left"]["box"] == [0, 0, 80, 120]
    assert cameras["shelf"]["regions"]["right"]["mask"] == [[80, 0], [160, 0], [160, 120], [80, 120]]
    assert (cameras["belt"]["find"], cameras["aisle"]["find"]) == ("motion", str(tmp_path / "finder.onnx"))
    assert (cameras["top"]["station"], cameras["side"]["station"]) == ("booth", "booth")
    assert first_result["objects"][0]["label"] == "green"
    assert [sink["name"] for sink in status["sinks"]] == ["log"]
    assert '"result"' in (tmp_path / "messages.jsonl").read_text()


def test_settings_from_release_override_config(upgraded_daemon):
    with connect_clients(upgraded_daemon, "till", STORED_KEY_PATH) as (camera, messages):
        camera.send(draw_image("red"), trigger=1)
        result = next(message for message in messages if "trigger" in message)
    assert [tracked_object["region"] for tracked_object in result["objects"]] == ["tray"]
    status = upgraded_daemon.get_json("/api/status")
    cameras = {camera["camera"]: camera for camera in status["cameras"]}
    assert status["miss_cost"] == 2.5
    assert (cameras["gate"]["expect"], cameras["gate"]["size_limits"]) == (["blue"], {"blue": [10, 20]})
    assert (cameras["shelf"]["find"], cameras["shelf"]["regions"]) == ("motion", {})
    region = cameras["till"]["regions"]["tray"]
    assert (region["box"], region["mask"]) == ([1, 2, 30, 40], [[1, 2], [30, 2], [1, 40]])


def test_settings_from_release_yield_to_changed_config_and_flag(tmp_path):
    options, config_path = stored_data.create_deployment(tmp_path), tmp_path / "config.toml"
    stored_data.copy_state(tmp_path / "state")
    config_path.write_text(config_path.read_text().replace('["red", "green"]', '["green"]'))
    with start_daemon(*options, "--miss-cost", 4) as daemon:
        status = daemon.get_json("/api/status")
    (gate,) = (camera for camera in status["cameras"] if camera["camera"] == "gate")
    assert (status["miss_cost"], gate["expect"], gate["size_limits"]) == (4, ["green"], {"blue": [10, 20]})


def test_keys_from_release_admit_old_and_new_clients(upgraded_daemon, deployment_directory):
    keys_directory = deployment_directory / "keys"
    run_commands(["keys", keys_directory, "--client", "new"])
    for name in ("door.key", "allowed/door.public"):
        stored_key, new_key = (
            json.loads((keys_directory / name.replace("door", client)).read_text()) for client in ("door", "new")
        )
        assert describe_value(name, new_key) >= describe_value(name, stored_key)
        assert new_key.get("server") == stored_key.get("server")
    for client in ("door", "new"):
        with connect_clients(upgraded_daemon, f"{client} client", keys_directory / f"{client}.key") as (
            camera,
            messages,
        ):
            camera.send(draw_image("green"), time=5, boxes=[[0, 0, 80, 60]], trigger=17)
            result = next(message for message in messages if "trigger" in message)
        assert (result["trigger"], result["time"], result["objects"][0]["box"]) == (17, 5, [0, 0, 80, 60])


def test_unknowns_from_release_are_served_and_extended(upgraded_daemon, stored_groups, deployment_directory):
    groups_by_id = {group["id"]: group for group in upgraded_daemon.get_json("/api/unknowns")}
    for stored_group in stored_groups:
        group = groups_by_id[stored_group["id"]]
        urls = [f"/api/unknowns/{group['id']}/crops/{index}" for index in range(group["crops"])]
        jpegs = [upgraded_daemon.request("GET", url).content for url in urls]
        assert {column: group[column] for column in GROUP_COLUMNS} | {"jpegs": jpegs} == stored_group

    with connect_clients(upgraded_daemon, "door", STORED_KEY_PATH) as (camera, messages):
        for index, label in enumerate(["magenta"] * 10 + ["red"] * 10):
            camera.send(draw_image(label), time=0.1 * index)
        left = next(message for message in messages if message.get("event") == "left")
    assert left["group"] == stored_groups[1]["id"]
    stored_pictures = list((DATA_DIRECTORY / "state" / "pictures").iterdir())
    assert stored_pictures
    for path in stored_pictures:
        assert (deployment_directory / "state" / "pictures" / path.name).read_bytes() == path.read_bytes()


def test_unknowns_from_release_in_default_directory_can_be_named(stored_groups, tmp_path, monkeypatch):
    gallery = write_gallery(tmp_path / "gallery").resolve()
    monkeypatch.setenv("FEWSIGHT_STATE", str(tmp_path))
    stored_data.copy_state(tmp_path / f"gallery-{hashlib.sha256(os.fsencode(gallery)).hexdigest()[:10]}")
    unknowns = fewsight.Strangers(gallery)
    expected_groups = [(group["id"], group["sightings"], group["jpegs"]) for group in stored_groups]
    assert [(group.id, group.sightings, group.jpegs) for group in unknowns.groups()] == expected_groups
    unknowns.name(stored_groups[0]["id"], "yellow")
    unknowns.reject(stored_groups[1]["id"])
    for label, group in zip(("yellow", "_unknown"), stored_groups, strict=True):
        assert {path.read_bytes() for path in (gallery / label).iterdir()} == set(group["jpegs"])
    assert unknowns.groups() == []


def test_trash_from_release_is_listed_and_restored(upgraded_daemon, deployment_directory):
    image_entry, class_entry = entries = sorted((DATA_DIRECTORY / "state" / "trash").iterdir(), reverse=True)
    for removal, entry in zip(upgraded_daemon.get_json("/api/removals"), entries, strict=True):
        stored_fields = json.loads((entry / "removal.json").read_text())
        assert (removal["id"], removal["path"], removal["time"]) == (
            entry.name,
            stored_fields["path"],
            stored_fields["time"],
        )
        upgraded_daemon.request("POST", f"/api/removals/{entry.name}/undo")
    stored_paths = {"blue/2.png": image_entry / "content"}
    stored_paths |= {f"azure/{name}": class_entry / "content" / name for name in ("0.png", "1.png")}
    for name, stored_path in stored_paths.items():
        assert (deployment_directory / "gallery" / name).read_bytes() == stored_path.read_bytes()
    classes = upgraded_daemon.get_json("/api/classes")
    assert {name for gallery_class in classes for name in gallery_class["photos"]} >= stored_paths.keys()
