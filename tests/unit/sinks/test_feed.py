import threading

from hypothesis import given
from hypothesis import strategies as st

from fewsight.sinks.base import Sink
from fewsight.sinks.feed import EventPosition, MessageFeed
from fewsight.sinks.message import OutboundMessage
from tests.helpers.peers import wait_until


class ListSource:
    def __init__(self):
        self.events, self.last_position = [], EventPosition(0, 0)

    def append_event(self, is_stored=True):
        sequence = self.last_position.sequence + 1
        self.last_position, message = EventPosition(1000 * sequence, sequence), {"id": 1000 * sequence}
        self.events += [(sequence, message)] * is_stored
        return OutboundMessage("event", message)

    def read_events(self, after_id, limit):
        return [event for event in self.events if event[1]["id"] > after_id][: min(limit, 3)]


class PipelinedSink(Sink):
    """Its `send` returns before the destination has acknowledged anything."""

    is_acknowledged = False

    def send(self, message):
        pass

    def flush(self):
        if not self.is_acknowledged:
            raise OSError("no acknowledgement")


@given(st.lists(st.sampled_from(["event", "deleted event", "status", "take"]), max_size=40))
def test_message_feed_any_interleaving_keeps_order_and_counts_deleted_events(actions):
    source, feed, expected, actual = ListSource(), MessageFeed(), [], []
    feed.attach_source(source, source.last_position)
    for index, action in enumerate(actions):
        if action == "take":
            actual.append(feed.take(0))
            continue
        message = (
            OutboundMessage("status", {"n": index}) if action == "status" else source.append_event(action == "event")
        )
        feed.put(message)
        expected += [message.message] * (action != "deleted event")
    while not feed.is_empty:
        actual.append(feed.take(0))
    assert [message.message for message in actual if message] == expected
    assert (feed.lost_count, feed.message_count) == (actions.count("deleted event"), 0)


def test_sink_cursor_advances_only_after_acknowledgement():
    source, sink = ListSource(), PipelinedSink("test", include_results=False)
    sink.attach_event_source(source, source.last_position)
    threading.Thread(target=sink.run, daemon=True).start()
    sink.enqueue(source.append_event())
    wait_until(lambda: not sink.is_up)
    assert (sink.sent, sink.cursor) == (1, (0, 0))
    sink.is_acknowledged = True
    sink.close()
    assert (sink.sent, sink.cursor) == (1, source.last_position)
