"""Class metadata, reports, catch-up and resent frames, through a real daemon and its restart."""

import csv
import io
import itertools
import json
import threading

import fewsight
from fewsight.server.subprocess import reserve_ports, start_daemon
from tests.helpers.peers import create_http_client, render_jpeg, wait_until

FRAME_COUNT = 120


def test_daemon_metadata_reports_and_frames_survive_restart(mutable_gallery, tmp_path, cli):
    endpoint, sink_path = f"pull+bind:tcp://127.0.0.1:{reserve_ports(1)[0]}", tmp_path / "results.jsonl"
    (tmp_path / "site.toml").write_text('[sinks.log]\nto = "results.jsonl"\nresults = true\n')
    locations = ["--gallery", mutable_gallery, "--state", tmp_path / "state"]
    options = [*locations, "--frames", endpoint, "--config", tmp_path / "site.toml"]
    jpegs, first_daemon_stopped = [render_jpeg("gear"), render_jpeg("bolt")], threading.Event()

    def send_frames():
        with fewsight.Camera("till", endpoint) as camera:
            for seq in range(FRAME_COUNT):
                if seq == FRAME_COUNT // 2:
                    first_daemon_stopped.wait()
                camera.send(jpegs[seq // 10 % 2], time=1.8e9 + seq / 2)

    def read_messages(kind):
        lines = sink_path.read_text().split("\n")[:-1] if sink_path.exists() else []
        return [message for message in map(json.loads, lines) if message["type"] == kind]

    sender = threading.Thread(target=send_frames, daemon=True)
    with start_daemon(*options) as daemon, create_http_client(daemon) as client:
        route = "/api/classes/gear/metadata"
        assert client.put(route, json={"sku": "G-1", "note": "old"}).status_code == 200
        assert client.patch(route, json={"price": 2.5, "note": None}).json() == {"sku": "G-1", "price": 2.5}
        assert client.put(route, json={"price": [None]}).status_code == 400
        assert client.put(route, json=[]).status_code == 422
        assert client.get("/api/classes/absent/metadata").status_code == 404
        removal = client.delete("/api/classes/gear").json()
        client.post(f"/api/removals/{removal['id']}/undo")
        classes = {entry["label"]: entry.get("metadata") for entry in client.get("/api/classes").json()}
        assert (classes["gear"], classes["bolt"]) == ({"sku": "G-1", "price": 2.5}, None)
        (mutable_gallery / "die/metadata.toml").write_text("price = 1,99")
        wait_until(lambda: any("decimal point" in entry["text"] for entry in client.get("/api/warnings").json()))
        sender.start()
        wait_until(lambda: read_messages("result"))
    first_daemon_stopped.set()

    with start_daemon(*options) as daemon, create_http_client(daemon) as client:
        sender.join(60)
        wait_until(lambda: len(read_messages("result")) >= FRAME_COUNT)
        wait_until(lambda: client.get("/api/report").json()["count"] >= 11)
        rows = csv.DictReader(io.StringIO(client.get("/api/report?format=csv").content.decode("utf-8-sig")))
        assert {row["label"]: row["metadata.sku"] for row in rows} == {"gear": "G-1", "bolt": ""}
        page = client.get("/api/report", params={"format": "html", "camera": "till"})
        assert "G-1" in page.text
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert client.get("/api/report?interval=soon").status_code == 400
        events = read_messages("event")
        with fewsight.Subscriber(daemon.results_address, results=False, after=events[0]["id"], timeout=30) as messages:
            replayed = list(itertools.islice(messages, len(events) - 1))
        assert [event["id"] for event in replayed] == [event["id"] for event in events[1:]]

    results = read_messages("result")
    assert [result["seq"] for result in results] == list(range(FRAME_COUNT))
    assert results[0]["objects"][0]["metadata"] == {"sku": "G-1", "price": 2.5}
    counts = json.loads(cli("report", *locations, "--json").stdout)["counts"]
    assert {count["label"]: count["count"] for count in counts} == {"gear": 6, "bolt": 6}
