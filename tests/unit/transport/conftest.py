import contextlib
import queue
import threading

import pytest
import zmq

from fewsight.server.ingest import FrameReceiver
from fewsight.transport.addresses import FrameEndpoint
from fewsight.transport.curve_auth import CurveAuthConfig


@pytest.fixture
def zmq_context():
    context = zmq.Context()
    yield context
    context.destroy(linger=0)


@pytest.fixture
def start_receiver(zmq_context):
    """Return a function that runs a `FrameReceiver`, and returns its endpoint and a queue of (frames, senders)."""
    stop_event = threading.Event()

    def start(kind, before_enqueue=lambda: None):
        receiver = FrameReceiver(zmq_context, FrameEndpoint(kind, True, "tcp://127.0.0.1:0"), CurveAuthConfig())
        batches = queue.SimpleQueue()

        def enqueue_frames(frames, senders, _is_lossless):
            before_enqueue()
            batches.put((frames, senders))

        thread = threading.Thread(target=receiver.run, args=(enqueue_frames, lambda: None, stop_event))
        thread.start()
        cleanup.callback(thread.join)
        return receiver.endpoint, batches

    with contextlib.ExitStack() as cleanup:
        yield start
        stop_event.set()
