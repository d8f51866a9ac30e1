import base64
import contextlib
import csv
import html.parser
import io
import itertools
import json
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from fewsight.cli import app
from fewsight.core.errors import FewsightError
from fewsight.core.events import Anomaly
from fewsight.reports.builder import build_report
from fewsight.reports.intervals import compute_interval_edges
from fewsight.storage.corrections import CorrectionEditor
from fewsight.storage.event_history import EventFilter, EventHistory
from fewsight.utils.local_time import parse_time
from tests.helpers.events import append_event, create_new_event, open_store
from tests.helpers.time_zones import use_time_zone

HOSTILE_TEXT = '=1+1;@A1"><script>[red]\x1b'


@pytest.fixture(autouse=True, scope="module")
def _use_berlin_time():
    with use_time_zone("Europe/Berlin"):
        yield


class Site:
    """A gallery, and a store whose writer stays open, as a running daemon's does."""

    def __init__(self, directory, store):
        self.gallery, self.state, self._store = directory / "gallery", directory / "state", store
        for label in ("gear", "bolt"):
            (self.gallery / label).mkdir(parents=True)
        (self.gallery / "gear/metadata.toml").write_text('sku = "G-1"\nprice = -1.5\n[supplier]\nname = "Müller"\n')

    def add_event(self, time, label="gear", kind="left", **fields):
        return append_event(self._store, kind, label, time=parse_time(time), **fields)["id"]

    def correct_event(self, event_id, label):
        with contextlib.closing(EventHistory(self.state)) as history:
            CorrectionEditor(self.gallery, self.state, history).correct_object(event_id, label, enroll=False)

    def run_report(self, *options):
        arguments = ["report", "--gallery", self.gallery, "--state", self.state, *options]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "200"})
        assert result.exit_code == 0, result.output
        return result.stdout

    def get_report(self, *options):
        return json.loads(self.run_report("--json", *options))


@pytest.fixture
def site(tmp_path):
    with open_store(tmp_path / "state") as store:
        yield Site(tmp_path, store)


def get_counts(counts):
    return {count["label"]: count["count"] for count in counts}


def test_report_night_shift_counts_objects_that_left_in_range(site):
    for time in ("2027-01-06 21:59:59", "2027-01-06 22:00", "2027-01-07 05:59:59", "2027-01-07 06:00"):
        site.add_event(time)
    site.add_event("2027-01-07 01:00", "bolt", camera="till", because="other label")
    site.add_event("2027-01-07 01:10", None, because="unknown")
    site.add_event("2027-01-07 01:20", "retired", metadata={"sku": "R-1"})
    site.add_event("2027-01-07 02:00", kind="appeared", track=2)
    site.add_event("2027-01-07 02:01", kind="crossed", track=2, line="exit", direction="forward")
    night = ("--since", "2027-01-06 22:00", "--until", "06:00")

    report = site.get_report(*night, "--interval", "4h")
    assert get_counts(report["counts"]) == {"gear": 2, "bolt": 1, "retired": 1, None: 1}
    assert [count.get("metadata", {}).get("sku") for count in report["counts"]] == ["G-1", None, "R-1", None]
    assert (report["count"], report["unknown"], report["unexpected"], report["reject_count"]) == (5, 1, 2, 2)
    assert [(camera["camera"], camera["count"]) for camera in report["cameras"]] == [("belt", 4), ("till", 1)]
    assert [(entry["local_start"], entry["count"], len(entry["crossings"])) for entry in report["intervals"]] == [
        ("2027-01-06 22:00", 4, 0),
        ("2027-01-07 02:00", 1, 1),
    ]
    assert report["crossings"] == [
        {"camera": "belt", "line": "exit", "direction": "forward", "label": "gear", "count": 1}
    ]
    assert [reject["because"] for reject in report["rejects"]] == ["unknown", "other label"]
    assert get_counts(site.get_report(*night, "--camera", "till")["counts"]) == {"bolt": 1}
    assert get_counts(site.get_report("--label", "_unknown")["counts"]) == {None: 1}
    assert "the camera tll has no objects" in site.get_report("--camera", "tll")["warnings"][0]
    assert ["gear", "2", "40.0%", "0", "G-1", "-1.5", "Müller"] in map(str.split, site.run_report(*night).splitlines())


def test_report_corrections_change_counts_and_give_error_rate(site):
    event_ids = [site.add_event("2027-01-07 06:00", because="too small") for _ in range(10)]
    assert site.get_report()["errors"]["reviewed_error_rate"] is None
    for event_id, label in zip(event_ids, ["gear", "bolt", None, "_empty"], strict=False):
        site.correct_event(event_id, label)
    report = site.get_report()
    assert get_counts(report["counts"]) == {"gear": 7, "bolt": 1, None: 1}
    assert (report["errors"]["error_rate"], report["errors"]["reviewed_error_rate"]) == (0.3, 0.75)
    assert len(report["rejects"]) == report["reject_count"] == 9
    assert "changed 3 of 4 reviewed objects (75.0%)" in site.run_report()


def test_report_anomalous_object_is_counted_and_rejected(site):
    site.add_event("2027-01-07 06:00")
    site.add_event("2027-01-07 06:01", anomaly=Anomaly(0.99, True, (0, 0, 9, 9)))
    report = site.get_report()
    assert (report["anomalous"], report["counts"][0]["anomalous"], report["reject_count"]) == (1, 1, 1)
    assert [reject["anomalous"] for reject in report["rejects"]] == [True]
    assert "<span>anomalous</span>" in site.run_report("--html", "-")
    assert ["gear", "2", "100.0%", "0", "1"] in (line.split()[:5] for line in site.run_report().splitlines())


def test_report_crossings_outside_objects_range_get_their_own_intervals(site):
    site.add_event("2027-01-07 06:00", kind="crossed", line="exit", direction="forward")
    assert len(site.get_report()["intervals"]) == 1
    site.add_event("2027-01-07 09:00", track=2)
    rows = list(csv.reader(io.StringIO(site.run_report("--interval", "1h", "--crossings-csv", "-"))))
    assert [(row[0], *row[3:]) for row in rows[1:]] == [("2027-01-07 06:00:00", "belt", "exit", "forward", "gear", "1")]


@pytest.mark.parametrize(
    ("since", "until", "interval", "expected_hours"),
    [
        ("2027-03-27", "2027-03-30", "1d", [24, 23, 24]),
        ("2027-10-30 14:00", "2027-10-31 14:00", "8h", [8, 9, 8]),
        ("2027-10-31 01:00", "2027-10-31 04:00", "1h", [1, 1, 1, 1]),
        ("2027-03-28 00:00", "2027-03-28 06:00", "2h", [2, 1, 2]),
    ],
)
def test_report_intervals_across_clock_change_follow_local_time(site, since, until, interval, expected_hours):
    for timestamp in range(int(parse_time(since)), int(parse_time(until)), 3600):
        site.add_event(str(timestamp))
    intervals = site.get_report("--since", since, "--until", until, "--interval", interval)["intervals"]
    assert [entry["count"] for entry in intervals] == expected_hours
    assert len({entry["local_start"] for entry in intervals}) == len(intervals)


def test_compute_interval_edges_weeks_start_on_monday():
    edges = compute_interval_edges(parse_time("2027-03-24 10:00"), parse_time("2027-03-30"), 7 * 86_400)
    assert edges == [parse_time(day) for day in ("2027-03-22", "2027-03-29", "2027-04-05")]


@settings(max_examples=25)
@given(
    st.sampled_from(["Europe/Berlin", "Asia/Kathmandu", "Australia/Lord_Howe", "America/Santiago"]),
    st.lists(st.tuples(st.floats(1.8e9, 1.81e9), st.sampled_from(["gear", "bolt", None])), max_size=20),
    st.none() | st.floats(1.8e9, 1.805e9) | st.just(1.8e9),
    st.sampled_from([None, 5 * 3600, 86_400, 7 * 86_400]),
)
def test_build_report_any_zone_counts_each_object_once_in_its_interval(zone, objects, since, interval_s):
    with use_time_zone(zone), tempfile.TemporaryDirectory() as directory, open_store(Path(directory)) as store:
        store.append_events([create_new_event(store, "left", label, time=time) for time, label in objects])
        with contextlib.closing(EventHistory(Path(directory))) as history:
            report = build_report(history, EventFilter(since), {}, interval_s=interval_s, max_rejects=0)
    objects = [(time, label) for time, label in objects if time >= (since or 0)]
    assert get_counts(report["counts"]) == Counter(label for _, label in objects)
    assert all(first["end"] == second["start"] for first, second in itertools.pairwise(report["intervals"]))
    assert sum(entry["count"] for entry in report["intervals"]) == len(objects)
    for entry in report["intervals"]:
        expected = Counter(label for time, label in objects if entry["start"] <= time < entry["end"])
        assert get_counts(entry["counts"]) == expected


def test_report_csv_with_formulas_keeps_them_as_text(site, tmp_path):
    site.add_event("2027-01-07 06:00")
    for text in (HOSTILE_TEXT, " +1", "\t-1", "a\n=1", "\uff1d1"):
        site.add_event("2027-01-07 06:00", text, camera=text, metadata={text: text})
    site.run_report("--csv", tmp_path / "counts.csv")
    content = (tmp_path / "counts.csv").read_bytes()
    assert content.startswith(b"\xef\xbb\xbf")
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))
    (gear_row,) = (row for row in rows if row["label"] == "gear")
    expected = {
        "start": "2027-01-07 06:00:00",
        "count": "1",
        "metadata.price": "-1.5",
        "metadata.supplier.name": "Müller",
    }
    assert gear_row.items() >= expected.items()
    assert len(rows) == 6
    for delimiter in ",;\t":
        cells = itertools.chain(*csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""), delimiter=delimiter))
        assert {cell for cell in cells if cell.lstrip().startswith(tuple("=+-@\uff1d"))} <= {"-1.5"}


def test_report_html_is_self_contained_and_escapes_text(site):
    site.add_event("2027-01-07 06:00", HOSTILE_TEXT, camera=HOSTILE_TEXT, because="other label", jpeg=b"reject")
    site.add_event("2027-01-07 07:00", jpeg=b"accepted")
    site.add_event("2027-01-07 08:00", None)
    elements, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: elements.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(site.run_report("--html", "-"))
    sources = [attributes[name] for _, attributes in elements for name in ("src", "href") if name in attributes]
    assert sources == [f"data:image/jpeg;base64,{base64.b64encode(b'reject').decode()}"]
    assert not any(tag == "script" for tag, _ in elements)
    assert sum(tag == "rect" and "x" in attributes for tag, attributes in elements) == 3
    assert {HOSTILE_TEXT, "Image no longer stored", "G-1"} <= set(texts)
    assert "\x1b" not in site.run_report()


def test_report_directory_without_store_is_empty_and_unchanged(site, tmp_path):
    site.state = tmp_path / "released state"
    site.state.mkdir()
    assert site.get_report("--html", tmp_path / "empty.html")["counts"] == []
    assert "No object left" in (tmp_path / "empty.html").read_text()
    assert not any(site.state.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--since", "last night"], "cannot parse the time"),
        (["--interval", "0s"], "whole number of seconds"),
        (["--since", "30d", "--interval", "1s"], "choose a longer interval"),
        (["--json", "--csv", "-"], "output of their own"),
        (["--csv", "--json"], "not a file"),
        (["--state", "absent"], "no state directory"),
        (["--gallery", "absent"], "no gallery directory"),
    ],
)
def test_report_invalid_option_raises(site, options, message):
    with pytest.raises(FewsightError, match=message):
        site.run_report(*options)
