"""Start the daemon's threads, monitor them, and stop them in order."""

import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol

import cv2
import zmq

from fewsight.config.settings import Settings
from fewsight.core.errors import FewsightError
from fewsight.server.commands import handle_command
from fewsight.server.ingest import FrameReceiver, drain_receivers, read_configured_camera
from fewsight.server.publisher import MessagePublisher
from fewsight.server.service import RecognitionService
from fewsight.server.session_ledger import SessionLedger
from fewsight.storage.state_directory import lock_state_directory, release_reserved_space
from fewsight.transport.addresses import FrameEndpoint
from fewsight.transport.curve_auth import CurveAuthConfig
from fewsight.utils.garbage_collection import freeze_allocations
from fewsight.utils.system import release_freed_memory

WATCHDOG_TIMEOUT_S = 120.0
_WATCHDOG_INTERVAL_S = 1.0
# A batch reacquires the GIL many times. With Python's 5 ms, each time would wait that long behind a metrics scrape.
_SWITCH_INTERVAL_S = 0.0003

log = logging.getLogger(__name__)


class HttpServerProtocol(Protocol):
    address: str

    def run(self) -> None: ...

    def stop(self) -> None: ...

    def attach_service(self, service: RecognitionService) -> AbstractContextManager[None]: ...


class Daemon:
    def __init__(
        self, settings: Settings, endpoints: Sequence[FrameEndpoint], results_address: str, auth: CurveAuthConfig
    ) -> None:
        self._settings, self._endpoints, self._results_address, self._auth = settings, endpoints, results_address, auth
        self._stop_event = threading.Event()

    def run(self, http: HttpServerProtocol) -> None:
        """Serve until KeyboardInterrupt. The frames that have arrived are then processed, and all tracks ended."""
        assert self._settings.state
        cv2.setNumThreads(1)  # Frames run in parallel instead.
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        threading.excepthook = self._handle_thread_failure
        with ExitStack() as shutdown:
            context = zmq.Context()
            shutdown.callback(context.destroy)
            shutdown.callback(_start_thread("http", http.run).join)
            shutdown.callback(http.stop)
            # Before the sockets, because binding an ipc:// address takes it from the daemon that has it.
            shutdown.enter_context(lock_state_directory(self._settings.state))
            self._start_authenticator(context, shutdown)
            publisher = MessagePublisher(context, self._results_address, self._auth)
            shutdown.callback(publisher.close)
            ledger = SessionLedger(self._settings.state)
            receivers = [FrameReceiver(context, endpoint, self._auth, ledger) for endpoint in self._endpoints]
            endpoints = [str(receiver.endpoint) for receiver in receivers]
            with freeze_allocations(), release_reserved_space(self._settings.state):
                service = RecognitionService(self._settings, publisher, endpoints, handle_command)
            # It is not joined, because a dead mount can block it. It closes after the sinks, to save their cursors.
            _start_thread("events", service.events.writer.run)
            shutdown.callback(service.events.writer.close)
            shutdown.enter_context(publisher.serve_event_history(service.read_events_after))
            _start_sinks(service, shutdown)
            release_freed_memory()
            shutdown.enter_context(ledger.save_periodically(service.count_pending_frames))
            self._start_processing(service, receivers, shutdown)

            shutdown.enter_context(http.attach_service(service))
            log.info("frames from %s", ", ".join(endpoints))
            log.info("state directory %s", self._settings.state)
            log.info("ready: results on %s, console on http://%s", publisher.address, http.address)
            while not self._stop_event.is_set():
                time.sleep(_WATCHDOG_INTERVAL_S)  # Not `wait`, whose lock a KeyboardInterrupt can leave held.
                if service.get_longest_job_s() > WATCHDOG_TIMEOUT_S:
                    log.critical("a worker has been stuck for %d s", WATCHDOG_TIMEOUT_S)
                    os._exit(1)  # An orderly shutdown would wait for it.
        raise FewsightError("stopped because a thread failed; its error is above")

    def _start_authenticator(self, context: zmq.Context, shutdown: ExitStack) -> None:
        if self._auth.keys:
            from zmq.auth.thread import ThreadAuthenticator

            authenticator = ThreadAuthenticator(context)  # Without it, any client with the server's key is accepted.
            authenticator.configure_curve_callback("*", self._auth)
            authenticator.start()
            shutdown.callback(authenticator.stop)

    def _start_processing(
        self, service: RecognitionService, receivers: Sequence[FrameReceiver], shutdown: ExitStack
    ) -> None:
        """Shutdown runs the callbacks and joins in reverse order."""

        def start_joined(name: str, target: Callable[..., None], *arguments: object) -> None:
            shutdown.callback(_start_thread(name, functools.partial(target, *arguments)).join)

        # It is not joined, because a dead mount can block it.
        _start_thread("gallery", functools.partial(service.run_gallery_watcher, self._stop_event))
        shutdown.callback(service.close)
        for _ in range(service.worker_count):
            start_joined("worker", service.run_worker)
        shutdown.callback(service.stop_workers)
        for receiver in receivers:
            start_joined(
                "receiver", receiver.run, service.enqueue_frames, service.count_invalid_message, self._stop_event
            )
        use_gpu = self._settings.model.device in ("cuda", "tensorrt")
        for name, camera in self._settings.cameras.items():
            if camera.source is not None:
                start_joined(
                    "camera", read_configured_camera, name, camera, service.enqueue_frames, self._stop_event, use_gpu
                )
        start_joined("timer", service.run_timers)
        shutdown.callback(service.stop_input)
        shutdown.callback(self._stop_event.set)
        shutdown.callback(drain_receivers, receivers, self._stop_event)

    def _handle_thread_failure(self, failure: threading.ExceptHookArgs) -> None:
        """Any thread's failure stops the daemon, which must never run without producing results."""
        log.critical("the %s thread failed", failure.thread and failure.thread.name, exc_info=failure.exc_value)
        self._stop_event.set()


def _start_sinks(service: RecognitionService, shutdown: ExitStack) -> None:
    for sink in service.sinks:
        _start_thread("sink", sink.run)
        shutdown.callback(sink.close)
        shutdown.enter_context(service.subscribe(sink.enqueue, include_results=sink.include_results))


def _start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread
