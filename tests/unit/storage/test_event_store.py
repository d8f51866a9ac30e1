"""Writing, querying and correcting stored events."""

import shutil
import sqlite3
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsight.core.errors import FewsightError, NotFoundError
from fewsight.storage.corrections import CorrectionEditor
from fewsight.storage.event_history import EventFilter, EventHistory
from fewsight.storage.event_schema import TIME_BLOCK_S
from fewsight.storage.event_store import ObjectJpegs
from tests.golden.stored_data import copy_state
from tests.helpers.events import START_TIME, append_event, create_new_event, open_store

ALL = EventFilter()
times = st.integers(0, 12).map(lambda index: START_TIME + index * TIME_BLOCK_S / 3)
cameras, labels = st.sampled_from(["a", "b' --"]), st.sampled_from(["gear", "écrou", None])
flags = st.sampled_from([None, True, False])


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path / "state") as store:
        yield store


@pytest.fixture
def history(tmp_path):
    with closing(EventHistory(tmp_path / "state")) as history:
        yield history


@pytest.fixture
def editor(tmp_path, history):
    (tmp_path / "gallery/gear").mkdir(parents=True)
    (tmp_path / "gallery/gear/own.jpg").write_bytes(b"crop")
    return CorrectionEditor(tmp_path / "gallery", tmp_path / "state", history)


def count_labels(history):
    return {row.label: row.count for row in history.count_objects(ALL)}


def list_gallery(tmp_path):
    """Return the file count of each class directory."""
    return {path.name: len(list(path.iterdir())) for path in (tmp_path / "gallery").iterdir()}


def matches_filter(event, event_filter):
    is_unknown, is_unexpected = event["unknown"], event["unexpected"]
    return (
        (event_filter.since or 0) <= event["time"] < (event_filter.until or 2 * START_TIME)
        and event["camera"] in (event_filter.cameras or [event["camera"]])
        and (not event_filter.labels or (event["label"] or "_unknown") in event_filter.labels)
        and event_filter.unknown in (None, is_unknown)
        and event_filter.unexpected in (None, is_unexpected)
        and event_filter.rejected in (None, is_unknown or is_unexpected)
    )


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.booleans(), cameras, st.integers(1, 3), labels, times, st.booleans()), min_size=5, max_size=30
    ),
    st.lists(
        st.builds(
            EventFilter,
            st.none() | times,
            st.none() | times,
            st.lists(cameras, max_size=2),
            st.lists(labels.map(lambda label: label or "_unknown"), max_size=2),
            st.none() | flags,
            st.none() | flags,
            st.none() | flags,
        ),
        min_size=5,
        max_size=5,
    ),
    st.integers(1, 12),
)
def test_history_any_events_and_filter_pages_and_counts_match_reference(steps, filters, batch_size):
    with (
        tempfile.TemporaryDirectory() as name,
        open_store(Path(name)) as store,
        closing(EventHistory(Path(name))) as history,
    ):
        open_events, left_events, batch = {}, [], []
        for is_leaving, camera, track, label, event_time, is_unexpected in steps:
            kind = "appeared" if open_events.pop((camera, track), None) is None else "left" if is_leaving else "changed"
            because = "other label" if is_unexpected else None
            fields = {"camera": camera, "track": track, "time": event_time, "because": because}
            batch.append(create_new_event(store, kind, label, **fields))
            event = batch[-1].message
            if len(batch) == batch_size:
                store.append_events(batch)
                batch = []
            left_events.append(event) if kind == "left" else open_events.update({(camera, track): event})
        store.append_events(batch)
        assert len(store.create_left_events(store.slot)) == len(open_events)
        for event_filter in (ALL, *filters):
            expected = [event for event in (*left_events, *open_events.values()) if matches_filter(event, event_filter)]
            listed_ids = []
            while page := history.list_objects(event_filter, 2, listed_ids[-1] if listed_ids else None):
                listed_ids += [stored.message["id"] for stored in page]
            assert listed_ids == sorted((event["id"] for event in expected), reverse=True)
            expected = [event for event in expected if event["event"] == "left"]
            for interval_s in (60, 2 * TIME_BLOCK_S):
                counts = {row[:3]: row.count for row in history.count_objects(event_filter, interval_s)}
                assert counts == Counter(
                    (e["time"] // interval_s * interval_s, e["camera"], e["label"]) for e in expected
                )
            assert history.measure_errors(event_filter).object_count == len(expected)
            event_times = sorted(event["time"] for event in expected)
            assert history.get_time_range(event_filter) == ((event_times[0], event_times[-1]) if expected else None)


@pytest.mark.parametrize("event_time", [12.5, -3.0, 1e30])
def test_history_time_that_is_not_unix_time_is_filed_under_time_of_insertion(store, history, event_time):
    append_event(store, "left", time=event_time)
    (stored,) = history.list_objects(EventFilter(since=time.time() - 60), 10)
    assert (stored.message["time"], stored.time) == (event_time, stored.stored_at)


def test_history_crossings_are_counted_by_line_and_direction_within_one_object(store, history):
    object_id = append_event(store, "appeared")["id"]
    for direction in ("forward", "backward", "forward"):
        crossed = append_event(store, "crossed", line="exit", direction=direction)
    assert [row[2:] for row in history.count_crossings(ALL)] == [
        ("exit", "backward", "gear", 1),
        ("exit", "forward", "gear", 2),
    ]
    assert history.count_crossings(EventFilter(since=START_TIME + 1)) == []
    assert (
        [stored.id for stored in history.list_objects(ALL, 10)] == [history.get_object(crossed["id"]).id] == [object_id]
    )


def test_store_with_clock_set_back_allocates_increasing_ids(tmp_path, monkeypatch):
    with open_store(tmp_path) as store:
        first_id = append_event(store, "left")["id"]
    monkeypatch.setattr(time, "time", lambda: 5.0)
    with open_store(tmp_path) as store:
        assert first_id < store.allocate_event_id() < store.allocate_event_id() < 2**53


def test_store_concurrent_writers_on_new_directory_lose_nothing(tmp_path):
    def write_objects(is_daemon):
        with open_store(tmp_path, is_daemon=is_daemon) as store:
            store.recover_interrupted_writers()
            ids = [append_event(store, kind)["id"] for _ in range(20) for kind in ("appeared", "left")]
            store.mark_stopped()
            return ids

    with ThreadPoolExecutor(4) as pool:
        ids = [event_id for ids in pool.map(write_objects, [True, False, False, False]) for event_id in ids]
    with closing(EventHistory(tmp_path)) as history:
        assert (len(set(ids)), len(history.list_objects(ALL, 1000)), count_labels(history)) == (160, 80, {"gear": 80})


def test_store_recovery_ends_objects_of_dead_writers_only_and_keeps_version_1_pictures(tmp_path):
    state_directory = copy_state(tmp_path / "state")
    version_1_pictures = set((state_directory / "pictures").iterdir())
    with open_store(state_directory) as live_store, closing(EventHistory(state_directory)) as history:
        append_event(live_store, "appeared", "live")
        with open_store(state_directory) as dead_store:
            object_id = append_event(dead_store, "appeared", "dead")["id"]
            append_event(dead_store, "changed", "dead", time=START_TIME + 2, number=2)
            dead_store.update_open_images({("belt", 1): ObjectJpegs(b"crop", b"heat map")})
            Path(create_new_event(dead_store, "left", jpeg=b"orphan").message["picture"]).write_bytes(b"orphan")
        live_store.recover_interrupted_writers()
        left = history.get_object(object_id).message
        assert (left["event"], left["reason"], left["number"], left["duration"]) == ("left", "stopped", 3, 2)
        assert "previous" not in left
        assert history.read_image(object_id, "heat map") == b"heat map"
        heat_map_path = state_directory / f"pictures/left-{left['id']}-1.jpg"
        assert [tuple(row) for row in live_store.database.read_rows("PRAGMA integrity_check")] == [("ok",)]
        assert (count_labels(history), history.read_image(object_id)) == ({"dead": 1}, b"crop")
    assert set((state_directory / "pictures").iterdir()) == version_1_pictures | {Path(left["picture"]), heat_map_path}


def test_store_failed_transaction_leaves_no_event_and_no_file(store, history):
    event = create_new_event(store, "left", jpeg=b"crop")
    with pytest.raises(sqlite3.IntegrityError):
        store.append_events([event, event])
    assert history.list_objects(ALL, 10) == list(store.image_directory.iterdir()) == []


def test_store_deleted_image_directory_is_recreated(store, history):
    old_id = append_event(store, "left", jpeg=b"old")["id"]
    shutil.rmtree(store.image_directory)
    new_id = append_event(store, "left", jpeg=b"new")["id"]
    assert (history.read_image(old_id), history.read_image(new_id)) == (None, b"new")


@pytest.mark.parametrize(("is_corrupt", "cause"), [(False, "upgrade fewsight"), (True, "events.sqlite: file is not a")])
def test_history_unreadable_file_raises_with_cause(tmp_path, is_corrupt, cause):
    with closing(sqlite3.connect(path := tmp_path / "events.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    if is_corrupt:
        path.write_bytes(b"x" * 4096)
    with pytest.raises(FewsightError, match=cause):
        EventHistory(tmp_path)


def test_correction_replaced_and_undone_after_rename_restores_gallery_and_counts(store, history, editor, tmp_path):
    event_id, confirmed_id, *_ = (append_event(store, "left", jpeg=b"crop")["id"] for _ in range(4))
    editor.correct_object(confirmed_id, "gear")
    for label, expected_counts in [(None, {None: 1}), ("_empty", {}), ("e\u0301crou", {"écrou": 1})]:
        assert editor.correct_object(event_id, label).message["label"] == "gear"
        assert count_labels(history) == {"gear": 3} | expected_counts
    assert list_gallery(tmp_path) == {"gear": 1, "écrou": 1}
    errors = history.measure_errors(ALL)
    assert (errors.error_rate, errors.reviewed_error_rate, errors.corrections) == (0.25, 0.5, [("gear", "écrou", 1)])
    assert [stored.id for stored in history.list_objects(EventFilter(corrected=True), 10)] == [event_id]

    (tmp_path / "gallery/écrou").rename(tmp_path / "gallery/nut")
    editor.undo_correction(event_id)
    assert (list_gallery(tmp_path), count_labels(history)) == ({"gear": 1}, {"gear": 4})
    assert history.measure_errors(ALL).error_rate == 0
    with pytest.raises(NotFoundError, match="no correction"):
        editor.undo_correction(event_id)


def test_correction_of_object_in_view_outlasts_its_later_events(store, history, editor, tmp_path):
    object_id = append_event(store, "appeared", None)["id"]
    store.update_open_images({("belt", 1): ObjectJpegs(b"crop", b"heat map")})
    editor.correct_object(object_id, "nut")
    append_event(store, "left", "gear", jpeg=b"better crop")
    assert (count_labels(history), history.measure_errors(ALL).corrections) == ({"nut": 1}, [("gear", "nut", 1)])
    editor.correct_object(object_id, "nut")
    assert [path.read_bytes() for path in (tmp_path / "gallery/nut").iterdir()] == [b"better crop"]


@pytest.mark.parametrize(
    ("label", "enroll", "cause"),
    [("../up", None, "not a valid"), ("", None, "not a valid"), ("nut", True, "no longer")],
)
def test_correction_invalid_request_raises_and_changes_nothing(store, history, editor, tmp_path, label, enroll, cause):
    event_id = append_event(store, "left")["id"]
    with pytest.raises(FewsightError, match=cause):
        editor.correct_object(event_id, label, enroll)
    assert (history.get_object(event_id).correction, list_gallery(tmp_path)) == (None, {"gear": 1})
    assert editor.correct_object(event_id, "nut").correction.file_name is None
