import shutil
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from fewsight.config.retention import RetentionSettings
from fewsight.storage import event_retention
from fewsight.storage.event_history import EventFilter, EventHistory
from fewsight.storage.event_retention import EventRetention
from tests.helpers.events import append_event, create_new_event, open_store

DAY_S = 86_400
MEGABYTE_IMAGE = bytes(10**6)


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as store:
        yield store


@pytest.fixture
def history(tmp_path):
    with closing(EventHistory(tmp_path)) as history:
        yield history


@pytest.fixture
def advance_clock(monkeypatch):
    offsets, get_time = [], time.time
    monkeypatch.setattr(time, "time", lambda: get_time() + sum(offsets))
    return offsets.append


def apply_retention(retention):
    while retention.delete_excess():
        pass


def list_labels(history):
    return [stored.message["label"] for stored in history.list_objects(EventFilter(), 100)]


def test_retention_by_age_uses_time_of_insertion_and_keeps_objects_in_view(store, history, advance_clock):
    append_event(store, "appeared", "in view", track=9)
    append_event(store, "appeared", "old")
    append_event(store, "crossed", "old", line="exit", direction="forward")
    append_event(store, "left", "old", time=4e9, jpeg=b"crop")
    advance_clock(60 * DAY_S)
    append_event(store, "left", "old footage", time=1.1e9)
    advance_clock(31 * DAY_S)
    apply_retention(EventRetention(store, None))
    assert list_labels(history) == ["old footage", "in view"]
    assert len(history.list_objects(EventFilter(since=1e9), 10)) == 2
    assert history.count_crossings(EventFilter()) == list(store.image_directory.iterdir()) == []
    append_event(store, "left", "in view", track=9)
    assert list_labels(history) == ["in view", "old footage"]


def test_retention_without_settings_keeps_saved_limits(store, history, advance_clock):
    append_event(store, "left")
    apply_retention(EventRetention(store, RetentionSettings(max_age_days=400)))
    advance_clock(399 * DAY_S)
    apply_retention(EventRetention(store, None))
    assert list_labels(history) == ["gear"]


def test_retention_by_size_deletes_images_of_rejects_last_and_spares_recent_ones(store, history, advance_clock):
    retention = EventRetention(store, RetentionSettings(max_size_gb=0.01))

    def append_objects(count, label="gear", **fields):
        ids = [append_event(store, "left", label, jpeg=MEGABYTE_IMAGE, **fields)["id"] for _ in range(count)]
        advance_clock(100)
        return ids

    def list_kept(ids):
        apply_retention(retention)
        assert retention.size_bytes <= 10**7
        return [event_id for event_id in ids if history.read_image(event_id)]

    reject_ids = append_objects(2, None) + append_objects(2, because="other label")
    ordinary_ids = append_objects(10)
    assert list_kept(reject_ids + ordinary_ids) == reject_ids + ordinary_ids[-5:]
    reject_ids += append_objects(6, None)
    assert list_kept(reject_ids + ordinary_ids) == reject_ids[1:]
    recent_id = append_event(store, "left", jpeg=MEGABYTE_IMAGE)["id"]
    assert list_kept([*reject_ids, recent_id]) == [*reject_ids[2:], recent_id]
    assert len(list_labels(history)) == 21


def test_retention_with_too_few_old_images_deletes_recent_ones_in_same_call(store, advance_clock):
    append_event(store, "left", jpeg=b"old")
    advance_clock(100)
    store.append_events([create_new_event(store, "left", jpeg=MEGABYTE_IMAGE) for _ in range(12)])
    assert EventRetention(store, RetentionSettings(max_size_gb=0.01)).delete_excess()
    assert len(list(store.image_directory.iterdir())) == 9


def test_retention_by_size_deletes_oldest_events_and_shrinks_file(store, history, tmp_path, monkeypatch):
    monkeypatch.setattr(event_retention, "_BYTES_PER_GB", 10**8)
    monkeypatch.setattr(event_retention, "_MAX_DELETED_EVENTS", 100)
    monkeypatch.setattr(event_retention, "_MAX_RELEASED_PAGES", 10)
    store.append_events([create_new_event(store, "left", track=track) for track in range(3000)])
    apply_retention(EventRetention(store, RetentionSettings(max_size_gb=0.01)))
    tracks = [stored.message["track"] for stored in history.list_objects(EventFilter(), 3000)]
    assert 300 < len(tracks) < 1000
    assert [row.count for row in history.count_objects(EventFilter())] == [len(tracks)]
    assert tracks == list(range(2999, 2999 - len(tracks), -1))
    store.database.read_rows("PRAGMA wal_checkpoint(TRUNCATE)")
    assert (tmp_path / "events.sqlite").stat().st_size < 600_000


def test_retention_with_low_disk_space_stops_growth_but_deletes_no_event(store, history, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setattr(event_retention, "_MIN_IMAGES_AT_LOW_SPACE", 3)
    retention = EventRetention(store, None)
    for _ in range(8):
        append_event(store, "left", jpeg=MEGABYTE_IMAGE)
        apply_retention(retention)
    assert (len(list(store.image_directory.iterdir())), len(list_labels(history))) == (3, 8)
    assert caplog.text.count("MiB free") == 1


@pytest.mark.parametrize("fields", [{"max_size_gb": 0}, {"max_age_days": 0}, {"max_age_days": float("nan")}])
def test_retention_settings_out_of_range_raises_with_key(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        RetentionSettings(**fields)
