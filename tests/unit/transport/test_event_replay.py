import bisect
import contextlib
import itertools

import msgpack
import pytest
import zmq

import fewsight
from fewsight.server.publisher import MessagePublisher
from fewsight.server.subprocess import reserve_ports
from fewsight.transport import event_replay
from fewsight.transport.curve_auth import CurveAuthConfig


class EventHistory(list):
    """Events with increasing ids that are not consecutive."""

    error = None

    def add_events(self, count, publisher=None):
        for index in range(len(self), len(self) + count):
            self.append({"event": "left", "id": 1000 * (index + 1), "camera": ("door", "door2")[index % 2]})
            if publisher:
                publisher.publish("event", self[-1])

    def read_events(self, after_id, limit):
        if error := self.error:
            self.error = None
            raise error
        start = bisect.bisect_right(self, after_id, key=lambda event: event["id"])
        return self[start : start + limit]

    @contextlib.contextmanager
    def run_publisher(self, address="tcp://127.0.0.1:0"):
        with (
            zmq.Context() as context,
            contextlib.closing(MessagePublisher(context, address, CurveAuthConfig())) as publisher,
            publisher.serve_event_history(self.read_events),
        ):
            yield publisher


def test_subscriber_after_id_gets_stored_then_live_events_once_across_restart(monkeypatch):
    monkeypatch.setattr(event_replay, "_REQUEST_INTERVAL_S", 60)  # Nothing may depend on the periodic request.
    history, address = EventHistory(), f"tcp://127.0.0.1:{reserve_ports(1)[0]}"
    history.add_events(700)
    with fewsight.Subscriber(address, after=history[9]["id"], timeout=20) as subscriber:
        with history.run_publisher(address) as publisher:
            received = list(itertools.islice(subscriber, 100))
            history.add_events(50, publisher)
            received += itertools.islice(subscriber, 640)
            publisher.publish("result", {"camera": "door", "seq": 0})
            assert next(subscriber) == {"camera": "door", "seq": 0}
            history.add_events(1, publisher)
            received.append(next(subscriber))
        history.add_events(5)
        with history.run_publisher(address):
            received += itertools.islice(subscriber, 5)
    assert received == history[10:]


def test_subscriber_after_zero_filters_cameras_and_survives_store_error(monkeypatch, caplog):
    monkeypatch.setattr(event_replay, "_REQUEST_INTERVAL_S", 0.05)
    history = EventHistory()
    history.add_events(6)
    history.error = OSError("disk error")
    with (
        history.run_publisher() as publisher,
        fewsight.Subscriber(publisher.address, timeout=0) as other_subscriber,
        fewsight.Subscriber(publisher.address, cameras="door", after=0, timeout=20) as subscriber,
    ):
        assert list(itertools.islice(subscriber, 3)) == history[::2]
        assert list(other_subscriber) == []
        with fewsight.Subscriber(publisher.address, after=history[-1]["id"], timeout=0.2) as current_subscriber:
            assert list(current_subscriber) == []
    assert "disk error" in caplog.text


def test_publisher_malformed_replay_topic_gets_error(zmq_context):
    with EventHistory().run_publisher() as publisher:
        socket = zmq_context.socket(zmq.SUB)
        socket.rcvtimeo = 20_000
        socket.connect(publisher.address)
        socket.subscribe(b"\0replay/newest/1")
        assert "decimal event id" in msgpack.unpackb(socket.recv_multipart()[1])["error"]


@pytest.mark.parametrize("options", [{"after": -1}, {"after": "7"}, {"after": 1.5}, {"after": 1, "events": False}])
def test_subscriber_invalid_after_raises(options):
    with pytest.raises(fewsight.FewsightError, match="after"):
        fewsight.Subscriber(f"tcp://127.0.0.1:{reserve_ports(1)[0]}", **options)
