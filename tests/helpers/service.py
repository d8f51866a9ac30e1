"""The daemon's service in the test's own process, which starts in milliseconds and can be patched."""

import contextlib
import queue
import threading
from collections import defaultdict

import zmq

from fewsight.imaging.frame import Frame
from fewsight.server.commands import handle_command
from fewsight.server.publisher import MessagePublisher
from fewsight.server.service import RecognitionService
from fewsight.storage.state_directory import release_reserved_space
from fewsight.transport.curve_auth import CurveAuthConfig
from tests.golden.images import draw_image, encode_image

TIMEOUT_S = 20


class ServiceDriver:
    """`messages` has a queue of the published messages for each kind."""

    def __init__(self, service):
        self.service, self.messages, self._frame_count = service, defaultdict(queue.SimpleQueue), 0
        self.messages.update(result=queue.SimpleQueue(), event=queue.SimpleQueue())

    def send_objects(self, labels, camera="door"):
        """Send one frame of each label, a second apart, so that each replaces the last. Returns their results."""
        results = []
        for label in labels:
            self._frame_count += 1
            frame = Frame(camera, encode_image(draw_image(label)), self._frame_count, self._frame_count)
            self.service.enqueue_frames([frame], [None], True)
            results.append(self.messages["result"].get(timeout=TIMEOUT_S))
        return results

    def take_events(self, count):
        return [self.messages["event"].get(timeout=TIMEOUT_S) for _ in range(count)]

    def record_message(self, message):
        self.messages[message.kind].put(message.message)


@contextlib.contextmanager
def start_service(settings):
    """Yield a `ServiceDriver`. The service has no timer thread."""
    with zmq.Context() as context, contextlib.ExitStack() as shutdown:

        def start_thread(target):
            (thread := threading.Thread(target=target, daemon=True)).start()
            return thread

        publisher = MessagePublisher(context, "tcp://127.0.0.1:0", CurveAuthConfig())
        shutdown.callback(publisher.close)
        with release_reserved_space(settings.state):
            driver = ServiceDriver(service := RecognitionService(settings, publisher, [], handle_command))
        shutdown.enter_context(service.subscribe(driver.record_message, include_results=True))
        start_thread(service.events.writer.run)
        shutdown.callback(service.events.writer.close)
        for sink in service.sinks:
            start_thread(sink.run)
            shutdown.callback(sink.close)
            shutdown.enter_context(service.subscribe(sink.enqueue, include_results=False))
        shutdown.callback(service.close)
        for _ in range(service.worker_count):
            shutdown.callback(start_thread(service.run_worker).join, TIMEOUT_S)
        shutdown.callback(service.stop_workers)
        yield driver
