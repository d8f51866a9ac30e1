import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
import zmq

import fewsight
from fewsight.server.publisher import MessagePublisher
from fewsight.transport.curve_auth import CurveAuthConfig
from tests.helpers.peers import run_periodically, wait_until

MESSAGES = [
    ("result", {"camera": "door", "seq": 0}),
    ("result", {"camera": "door", "seq": 1, "trigger": b"\x01"}),
    ("event", {"camera": "door", "event": "left"}),
    ("answer", {"camera": "door", "trigger": 1}),
    ("status", {"camera": "door", "status": "online"}),
    ("heartbeat", {"heartbeat": 1}),
]


@pytest.fixture
def publisher(zmq_context):
    with contextlib.closing(MessagePublisher(zmq_context, "tcp://127.0.0.1:0", CurveAuthConfig())) as publisher:
        yield publisher


def test_subscriber_message_published_after_construction_is_received(publisher):
    for seq in range(200):
        with fewsight.Subscriber(publisher.address, cameras="door", timeout=20) as subscriber:
            publisher.publish("result", {"camera": "door2", "seq": seq})
            publisher.publish("result", {"camera": "door", "seq": seq})
            assert next(subscriber) == {"camera": "door", "seq": seq}


def test_subscriber_joining_busy_publisher_sees_no_gap(publisher):
    seqs = itertools.count()
    with run_periodically(lambda: publisher.publish("result", {"camera": "door", "seq": next(seqs)}), 0.0001):
        for _ in range(20):
            with fewsight.Subscriber(publisher.address, timeout=20) as subscriber:
                received = [next(subscriber)["seq"] for _ in range(20)]
            assert received == list(range(received[0], received[0] + 20))


def test_publisher_wildcard_socket_gets_every_kind_and_no_acknowledgement(zmq_context, publisher):
    socket = zmq_context.socket(zmq.SUB)
    socket.subscribe(b"")
    socket.connect(publisher.address)
    wait_until(lambda: publisher.publish("event", {"camera": "probe"}) or socket.poll(50))
    fewsight.Subscriber(publisher.address).close()
    publisher.publish_batch(MESSAGES)
    received = []
    while len(received) < len(MESSAGES):
        topic, body = socket.recv_multipart()
        if topic != b"event/probe":
            received.append((topic, body))
    topics = [b"result/door", b"result/door", b"event/door", b"answer/door", b"status/door", b"heartbeat"]
    assert received == [(topic, msgpack.packb(message)) for topic, (_, message) in zip(topics, MESSAGES, strict=True)]


def test_publisher_concurrent_batches_keep_order_of_each_thread(publisher):
    def publish_results(camera):
        for first_seq in range(0, 200, 4):
            publisher.publish_batch([("result", {"camera": camera, "seq": first_seq + index}) for index in range(4)])

    cameras = list("abcdefgh")
    with fewsight.Subscriber(publisher.address, timeout=20) as subscriber, ThreadPoolExecutor(len(cameras)) as pool:
        list(pool.map(publish_results, cameras))
        results = list(itertools.islice(subscriber, 200 * len(cameras)))
    for camera in cameras:
        assert [result["seq"] for result in results if result["camera"] == camera] == list(range(200))


def test_publisher_numpy_values_arrive_as_builtins(publisher):
    with fewsight.Subscriber(publisher.address, timeout=20) as subscriber:
        publisher.publish("result", {"camera": "door", "time": np.float64(1.5), "box": np.arange(4)})
        assert next(subscriber) == {"camera": "door", "time": 1.5, "box": [0, 1, 2, 3]}


def test_publisher_listener_gets_only_requested_messages_while_subscribed(publisher):
    all_messages, filtered_messages = [], []
    with publisher.subscribe(all_messages.append), publisher.subscribe(filtered_messages.append, include_results=False):
        publisher.publish_batch(MESSAGES)
    publisher.publish_batch(MESSAGES)
    assert [(outbound.kind, outbound.message) for outbound in all_messages] == MESSAGES
    assert filtered_messages == all_messages[1:]


def test_publisher_publish_after_close_is_ignored(publisher):
    received = []
    with publisher.subscribe(received.append):
        publisher.close()
        publisher.publish_batch(MESSAGES)
    assert received == []
