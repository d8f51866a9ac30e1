import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import fewsight
from fewsight.demo.synthetic_images import render_object
from fewsight.server.subprocess import start_daemon
from fewsight.storage import database, unknown_store
from tests.helpers.peers import read_metric, wait_until


@pytest.fixture
def state_directory(tmp_path):
    return tmp_path / "state"


def observe_unknown_objects(recognizer, unknown_names, rng):
    """Show each object once, followed by a gear. Return the `left` events of the unknown objects."""
    events = []
    for index, name in enumerate(name for unknown_name in unknown_names for name in (unknown_name, "gear")):
        recognizer.recognize(render_object(name, rng), time=index)
        events += recognizer.events
    return [event for event in events + recognizer.finish() if event.event == "left" and event.label is None]


def test_unknown_groups_after_restart_with_another_model_still_match(gallery, state_directory, rng):
    recognizer = fewsight.Recognizer(gallery, state=state_directory)
    first_events = observe_unknown_objects(recognizer, ["star", "pencil", "star", "star"], rng)
    later_events = observe_unknown_objects(fewsight.Recognizer(gallery, "stock", state=state_directory), ["star"], rng)
    assert [event.group for event in first_events + later_events] == [1, 2, 1, 1, 1]
    assert all(Path(event.picture).is_file() for event in first_events)
    groups = fewsight.Strangers(gallery, state_directory).groups()
    assert [(group.id, group.sightings) for group in groups] == [(1, 4), (2, 1)]


def test_state_directory_at_limits_evicts_groups_and_crops(gallery, state_directory, rng, monkeypatch):
    monkeypatch.setattr(unknown_store, "MAX_GROUPS", 1)
    monkeypatch.setattr(unknown_store, "MAX_CROPS", 2)
    observe_unknown_objects(fewsight.Recognizer(gallery, state=state_directory), ["pencil"] + ["star"] * 6, rng)
    (group,) = fewsight.Strangers(gallery, state_directory).groups()
    assert (group.id, len(group.jpegs)) == (2, 2)


def test_strangers_reject_and_dismiss_delete_group_but_failed_name_keeps_it(mutable_gallery, state_directory, rng):
    observe_unknown_objects(fewsight.Recognizer(mutable_gallery, state=state_directory), ["star", "pencil"], rng)
    strangers = fewsight.Strangers(mutable_gallery, state_directory)
    (mutable_gallery / "regular-file").touch()
    with pytest.raises(FileExistsError):
        strangers.name(1, "regular-file")
    assert [path.parent for path in strangers.reject(1)] == [mutable_gallery / "_unknown"]
    strangers.dismiss(2)
    assert strangers.groups() == []
    with pytest.raises(fewsight.FewsightError, match="no group 2"):
        strangers.name(2, "pencil")
    assert not (mutable_gallery / "pencil").exists()


def test_strangers_groups_during_concurrent_write_returns_snapshot(gallery, state_directory, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_TIMEOUT_S", 0)  # A blocked connection raises instead of waiting.
    strangers, writer = fewsight.Strangers(gallery, state_directory), unknown_store.UnknownStore(state_directory)
    group_ids = [writer.create_group(0), writer.create_group(0)]
    with writer.open_write_transaction():
        writer.create_group(0)
        assert [group.id for group in strangers.groups()] == group_ids


def test_strangers_groups_in_progress_does_not_block_writer(gallery, state_directory, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_TIMEOUT_S", 0)
    strangers, writer = fewsight.Strangers(gallery, state_directory), unknown_store.UnknownStore(state_directory)
    first_id, read_crops = writer.create_group(0), strangers.store.read_crops

    def write_and_read_crops(group_id):
        writer.create_group(0)
        return read_crops(group_id)

    monkeypatch.setattr(strangers.store, "read_crops", write_and_read_crops)
    assert [group.id for group in strangers.groups()] == [first_id]
    assert len(writer.list_group_ids()) == 2


def test_recognizer_on_disk_error_returns_event_without_picture(gallery, state_directory, rng):
    recognizer = fewsight.Recognizer(gallery, state=state_directory)
    shutil.rmtree(state_directory)
    assert [event.picture for event in observe_unknown_objects(recognizer, ["star"], rng)] == [None]


def test_strangers_newer_format_version_raises(gallery, tmp_path):
    with closing(sqlite3.connect(tmp_path / "unknowns.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(fewsight.FewsightError, match="upgrade fewsight"):
        fewsight.Strangers(gallery, tmp_path)


def test_unknowns_name_command_enrolls_group_in_running_daemon(mutable_gallery, state_directory, tmp_path, cli, rng):
    options = ["--gallery", mutable_gallery, "--state", state_directory]
    with (
        start_daemon(*options) as daemon,
        fewsight.Subscriber(daemon.results_address, results=False, timeout=20) as events,
        fewsight.Camera("belt", daemon.lossless_endpoint) as camera,
    ):

        def observe_star(timestamp):
            for offset, name in enumerate(["star", "gear"]):
                camera.send(render_object(name, rng), time=timestamp + offset)
            return next(event for event in events if event["event"] == "left" and event["label"] != "gear")

        assert [observe_star(timestamp)["group"] for timestamp in (0, 2)] == [1, 1]
        group = json.loads(cli("unknowns", "list", "--json", "--save", tmp_path / "crops", *options).stdout)
        assert (group["id"], group["sightings"], group["camera"]) == (1, 2, "belt")
        assert len(list((tmp_path / "crops").iterdir())) == group["crops"]
        cli("unknowns", "name", 1, "étoile", *options)
        wait_until(lambda: f"now has {12 + group['crops']} images" in daemon.log_path.read_text())
        assert read_metric(daemon, "gallery_classes") == 5
        assert observe_star(4)["label"] == "étoile"
