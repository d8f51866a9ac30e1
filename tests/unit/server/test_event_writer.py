"""The path from results through the event store to sinks, on slow and failing disks and across restarts."""

import itertools
import json
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from fewsight.config.schema import StationSettings
from fewsight.server import event_log, event_writer
from fewsight.sinks import base
from fewsight.sinks.registry import SinkSettings
from fewsight.storage.event_history import EventFilter, EventHistory
from fewsight.storage.event_store import EventStore
from tests.golden.images import KNOWN_LABELS
from tests.helpers.color_model import create_color_settings
from tests.helpers.peers import WebhookServer, wait_until
from tests.helpers.service import TIMEOUT_S, start_service


class FaultyDisk:
    """Transactions wait for `is_available`, and fail while `is_full`."""

    def __init__(self):
        self.is_available, self.is_blocking, self.is_full = threading.Event(), threading.Event(), False
        self.is_available.set()

    def check_write(self):
        if not self.is_available.is_set():
            self.is_blocking.set()
            self.is_available.wait(2 * TIMEOUT_S)
        if self.is_full:
            raise sqlite3.OperationalError("database or disk is full")


@pytest.fixture
def disk(monkeypatch):
    disk, append_events = FaultyDisk(), EventStore.append_events
    monkeypatch.setattr(EventStore, "append_events", lambda *args: disk.check_write() or append_events(*args))
    monkeypatch.setattr(event_writer, "_RETRY_INTERVAL_S", 0.05)
    yield disk
    disk.is_available.set()


@pytest.fixture
def start(color_gallery, tmp_path, monkeypatch):
    """Start a service on the test's state directory. `sinks` maps names to destinations."""

    def start_with_sinks(sinks=(), is_outage=False, **fields):
        monkeypatch.setattr(base, "_CLOSE_TIMEOUT_S", 0.1 if is_outage else TIMEOUT_S)
        monkeypatch.setattr(base, "_ABORT_TIMEOUT_S", TIMEOUT_S)
        sinks = {name: SinkSettings(str(destination)) for name, destination in dict(sinks).items()}
        return start_service(create_color_settings(color_gallery, state=tmp_path / "state", sinks=sinks, **fields))

    return start_with_sinks


def read_stored_events(tmp_path):
    with closing(EventHistory(tmp_path / "state")) as history:
        return [message for _, message in history.read_daemon_events(0, 10_000)]


def read_sink_numbers(path):
    return [json.loads(line)["number"] for line in path.read_text().splitlines()] if path.exists() else []


def get_values(events, key):
    return [event.get(key) for event in events]


def test_service_with_blocked_disk_publishes_results_and_delays_events_in_order(start, disk):
    labels = KNOWN_LABELS * 4
    disk.is_available.clear()
    with start() as driver:
        assert [result["objects"][0]["label"] for result in driver.send_objects(labels)] == list(labels)
        assert disk.is_blocking.wait(TIMEOUT_S)
        driver.service.events.writer.publish_overdue()
        assert driver.messages["event"].empty()
        disk.is_available.set()
        events = driver.take_events(2 * len(labels) - 1)
        assert driver.service.events.writer.skipped_snapshot_count == 0
    assert get_values(events, "number") == list(range(1, 2 * len(labels)))
    assert all(Path(event["picture"]).is_file() for event in events[1::2])


@pytest.mark.usefixtures("racing_threads")
def test_event_writer_with_concurrent_cameras_publishes_what_it_stores_in_id_order(start, tmp_path):
    with start() as driver:
        threads = [threading.Thread(target=driver.send_objects, args=(KNOWN_LABELS * 5, name)) for name in "abc"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    events = driver.take_events(90)
    assert get_values(events, "id") == sorted(set(get_values(events, "id")))
    assert json.loads(json.dumps(events)) == read_stored_events(tmp_path)


def test_event_writer_on_overflow_publishes_oldest_without_snapshot_and_stores_it_later(
    start, disk, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(event_writer, "MAX_WAITING_EVENTS", 2)
    disk.is_available.clear()
    with start() as driver:
        driver.send_objects(KNOWN_LABELS)
        assert [(event["number"], event.get("picture")) for event in driver.take_events(3)] == [
            (n, None) for n in (1, 2, 3)
        ]
        disk.is_available.set()
        assert driver.take_events(2)[0]["picture"]
        assert driver.service.events.writer.skipped_snapshot_count == 1
    assert get_values(driver.take_events(1), "number") == [6]
    assert driver.messages["event"].empty(), "an event was published twice"
    assert get_values(read_stored_events(tmp_path), "number") == list(range(1, 7))
    assert "too slow" in caplog.text


@pytest.mark.parametrize("method", ["publish_overdue", "flush"])
def test_event_writer_after_timeout_publishes_events_without_snapshot(start, disk, monkeypatch, method):
    monkeypatch.setattr(event_writer, "STORE_TIMEOUT_S", 0)
    disk.is_available.clear()
    with start() as driver:
        driver.send_objects(KNOWN_LABELS[:2])
        wait_until(lambda: driver.service.events.writer.unstored_count == 3)
        getattr(driver.service.events.writer, method)()
        assert get_values(driver.take_events(3), "picture") == [None] * 3
        assert driver.service.events.writer.skipped_snapshot_count == 1


def test_event_writer_with_full_disk_delivers_from_memory_and_stores_later(start, disk, tmp_path):
    disk.is_full, sink_path = True, tmp_path / "events.jsonl"
    with start({"log": sink_path}) as driver:
        driver.send_objects(KNOWN_LABELS)
        wait_until(lambda: read_sink_numbers(sink_path) == [1, 2, 3, 4, 5])
        assert get_values(driver.take_events(5), "picture") == [None] * 5
        expected = {"is_up": False, "error": "database or disk is full", "queued": 5, "lost": 0}
        assert driver.service.events.describe_store().items() >= expected.items()
        disk.is_full = False
        wait_until(lambda: driver.service.events.describe_store()["queued"] == 0)
        assert driver.service.events.describe_store()["is_up"]
    stored = read_stored_events(tmp_path)
    assert get_values(stored, "number") == read_sink_numbers(sink_path) == list(range(1, 7))
    assert all(Path(event["picture"]).is_file() for event in stored[1::2])


def test_event_writer_with_full_disk_until_exit_repeats_no_number_or_track(start, disk, tmp_path, monkeypatch):
    monkeypatch.setattr(event_writer, "MAX_UNSTORED_EVENTS", 4)
    disk.is_full = True
    with start() as driver:
        events = []
        for label, event_count in zip(KNOWN_LABELS, (1, 2, 2), strict=True):
            driver.send_objects([label])
            events += driver.take_events(event_count)
    events += driver.take_events(1)
    assert driver.service.events.describe_store()["lost"] == 2
    disk.is_full = False
    with start() as driver:
        driver.send_objects(["red"])
    events += driver.take_events(2)
    assert get_values(events, "number") == list(range(1, 9))
    assert get_values(events, "track") == [1, 1, 2, 2, 3, 3, 4, 4]


def test_station_after_restart_continues_numbers_and_tracks_of_itself_and_its_views(start):
    for run_index in range(2):
        with start(stations={"booth": StationSettings(["top", "side"])}) as driver:
            for camera in ("top", "side"):
                driver.send_objects(["yellow"], camera)
                driver.send_objects(["yellow"], camera)
        appeared, left = driver.take_events(2)
        for event in (left, *left["views"].values()):
            assert (event["number"], event["track"], event["group"]) == (2 * run_index + 2, run_index + 1, 1)
            assert Path(event["picture"]).is_file()
        assert appeared["camera"] == "booth"
        assert driver.service.events.history.count_objects(EventFilter())[0][1:4] == ("booth", None, run_index + 1)


def test_sink_after_outage_and_restarts_gets_each_event_once_in_order(start, tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "MAX_CACHED_EVENTS", 2)
    statuses = [200]
    with WebhookServer(iter(lambda: statuses[-1], None)) as webhook:
        for status in (200, 503, 503, 200):
            statuses.append(status)
            with start({"webhook": webhook.url}, is_outage=status != 200) as driver:
                driver.send_objects(KNOWN_LABELS)
            assert driver.service.sinks[0].lost == 0
    assert webhook.get_delivered("event") == [{"type": "event", **event} for event in read_stored_events(tmp_path)]


def test_sink_permanent_refusal_is_not_repeated_after_restart(start):
    with WebhookServer([404]) as webhook:
        for _ in range(2):
            with start({"webhook": webhook.url}) as driver:
                driver.send_objects(["red"])
    assert [(request.response_status, request.body["number"]) for request in webhook.requests] == list(
        zip([404, 200, 200, 200], itertools.count(1))
    )


@pytest.mark.parametrize(
    ("old_name", "new_name", "is_same_destination", "expected_numbers"),
    [
        pytest.param("file", "file", False, [3, 4], id="new destination with default name starts at present"),
        pytest.param("file", "file 2", True, [1, 2, 3, 4], id="same destination continues"),
        pytest.param("log", "log", False, [1, 2, 3, 4], id="same configured name continues"),
        pytest.param("log", "audit", False, [3, 4], id="new sink starts at present"),
    ],
)
def test_sink_cursor_after_change_of_settings(
    start, tmp_path, old_name, new_name, is_same_destination, expected_numbers
):
    (old_path := tmp_path / "logs/old.jsonl").parent.mkdir()
    with start({old_name: old_path}, is_outage=True) as driver:
        old_path.parent.rmdir()
        driver.send_objects(["red"])
    old_path.parent.mkdir()
    new_path = old_path if is_same_destination else old_path.with_name("new.jsonl")
    with start({new_name: new_path}) as driver:
        driver.send_objects(["red"])
    assert read_sink_numbers(new_path) == expected_numbers
