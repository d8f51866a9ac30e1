import threading

import msgpack
import numpy as np
import zmq

from fewsight.config.limits import MAX_MESSAGE_PARTS
from fewsight.transport import batch_io


def connect_socket(zmq_context, socket_type, address):
    socket = zmq_context.socket(socket_type)
    socket.rcvtimeo = 20_000
    socket.connect(address)
    return socket


def test_frame_receiver_blocked_consumer_loses_nothing_and_identifies_senders(zmq_context, start_receiver):
    consumer_ready = threading.Event()
    endpoint, batches = start_receiver("pull", before_enqueue=consumer_ready.wait)
    rng = np.random.default_rng(0)
    payloads = [rng.bytes(size) for size in (0, 1, 8192, 8193, 300_000) * 20]
    sockets = {name: connect_socket(zmq_context, zmq.PUSH, endpoint.address) for name in ("left", "right")}
    for seq, payload in enumerate(payloads):
        for name, socket in sockets.items():
            socket.send_multipart([name.encode(), msgpack.packb({"seq": seq}), payload])
    consumer_ready.set()
    received = []
    while len(received) < len(sockets) * len(payloads):
        received += zip(*batches.get(timeout=20), strict=True)
    for name in sockets:
        actual = [(frame.seq, bytes(frame.payload)) for frame, _ in received if frame.camera == name]
        assert actual == list(enumerate(payloads))
    assert len({sender for _, sender in received}) == len({(frame.camera, sender) for frame, sender in received}) == 2


def test_frame_receiver_too_many_parts_gives_error_and_continues(zmq_context, start_receiver):
    endpoint, batches = start_receiver("pull")
    socket = connect_socket(zmq_context, zmq.PUSH, endpoint.address)
    errors = []
    for part_count in (600, 4, 3):
        socket.send_multipart([b"door", msgpack.packb({}), *[b"x"] * (part_count - 2)])
        errors.append(batches.get(timeout=20)[0][0].error)
    assert errors[0].endswith(f"has 600, which is over the limit of {MAX_MESSAGE_PARTS}")
    assert errors[1].endswith("has 4")
    assert errors[2] is None


def test_frame_receiver_malformed_imagezmq_request_gets_reply(zmq_context, start_receiver):
    endpoint, batches = start_receiver("imagezmq")
    socket = connect_socket(zmq_context, zmq.REQ, endpoint.address)
    for parts in ([b""], [b'{"msg": "pi"}', *[b"x"] * 20], [b'{"msg": "pi"}', b"jpeg"]):
        socket.send_multipart(parts)
        assert socket.recv() == b"OK"
    assert "has 21" in batches.get(timeout=20)[0][0].error
    assert batches.get(timeout=20)[0][0].payload == b"jpeg"


def test_receive_batch_queued_messages_are_split_at_each_limit(zmq_context):
    receiver = zmq_context.socket(zmq.PULL)
    receiver.rcvtimeo = 0
    receiver.bind("inproc://frames")
    sender = connect_socket(zmq_context, zmq.PUSH, "inproc://frames")
    for _ in range(10):
        sender.send_multipart([b"a" * 5, b"b" * 5, b""])
    limits = [(4, 1000), (100, 25), (100, 1000), (100, 1000)]
    batches = [batch_io.receive_batch(receiver.underlying, count, size, max_parts=2) for count, size in limits]
    assert [len(batch) for batch in batches] == [4, 3, 3, 0]
    assert batches[0][0][:2] == ((b"aaaaa", b"bbbbb"), 3)
