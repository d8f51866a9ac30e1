"""The base class of sinks: ordered delivery, retries and the cursor."""

import abc
import logging
import threading
import time

from fewsight.sinks.feed import EventPosition, EventSource, MessageFeed
from fewsight.sinks.message import OutboundMessage

_INITIAL_RETRY_DELAY_S = 0.25
_MAX_RETRY_DELAY_S = 5.0
_MAINTENANCE_INTERVAL_S = 0.5
_CURSOR_INTERVAL_S = 0.25  # During a backlog. A crash repeats the events since the last update.
_CLOSE_TIMEOUT_S = 2.0
_ABORT_TIMEOUT_S = 1.0

log = logging.getLogger(__name__)


class PermanentDeliveryError(Exception):
    """A retry of this message would fail in the same way, so it is counted as lost."""


class RetryAfterError(OSError):
    """The destination asks for no further request within `delay_s`."""

    def __init__(self, message: str, delay_s: float) -> None:
        super().__init__(message)
        self.delay_s = delay_s


class Sink(abc.ABC):
    """Delivers messages in order on the thread that calls `run`, and retries each until it is accepted.

    `name` and the text of delivery errors are logged, so they must not contain credentials.

    Attributes:
        cursor: The position up to which the destination has accepted or permanently refused every event.
    """

    def __init__(self, name: str, *, include_results: bool) -> None:
        self.name = name
        self.include_results = include_results
        self.is_up = True
        self.sent = 0
        self._rejected_count = 0
        self._feed = MessageFeed()
        self.cursor = self._sent_position = self._feed.position
        self._next_cursor_time = 0.0
        self._is_sending = False
        self._close_requested, self._aborted, self._closed = threading.Event(), threading.Event(), threading.Event()

    @abc.abstractmethod
    def send(self, message: OutboundMessage) -> None:
        """Deliver one message. Raise `OSError` to have it retried, or `PermanentDeliveryError` to discard it."""

    def flush(self) -> None:  # noqa: B027
        """Hook for a `send` that returns early: wait until all that was sent is accepted, or raise `OSError`."""

    def run_maintenance(self) -> None:  # noqa: B027
        """Hook that is called periodically while no message waits. `OSError` marks the sink as down."""

    def release_resources(self) -> None:  # noqa: B027
        """Hook that is called once, after the last `send`."""

    def attach_event_source(self, source: EventSource, cursor: EventPosition) -> None:
        """Read events from `source`, starting after `cursor`. Call it before `run`."""
        self._feed.attach_source(source, cursor)
        self.cursor = self._sent_position = cursor

    def enqueue(self, message: OutboundMessage) -> None:
        """Queue `message` without blocking, unless this sink filters it out."""
        if message.is_untriggered_result and not self.include_results:
            return
        # A heartbeat that is delivered after an outage would report liveness at the wrong time.
        if message.kind == "heartbeat" and not self.is_up and self.queued:
            return
        self._feed.put(message)

    @property
    def queued(self) -> int:
        return self._feed.message_count + self._is_sending

    @property
    def lost(self) -> int:
        return self._feed.lost_count + self._rejected_count

    def run(self) -> None:
        """Deliver messages until `close` has been called, and either none waits or its timeout has passed."""
        while not (self._aborted.is_set() or (self._close_requested.is_set() and self._feed.is_empty)):
            try:
                self._deliver_next_message()
            except OSError as error:
                self._mark_down(error)
                if not self._feed.is_empty:  # Otherwise the next `take` waits.
                    self._aborted.wait(_INITIAL_RETRY_DELAY_S)
        self._advance_cursor()
        self.release_resources()
        self._closed.set()

    def close(self) -> None:
        """Deliver what waits, with a timeout so that an unreachable destination cannot block shutdown."""
        self._close_requested.set()
        self._feed.wake_consumer()
        if self._closed.wait(_CLOSE_TIMEOUT_S):
            return
        if queued_count := self.queued:
            message = "the sink %s was closed with %d undelivered messages; it gets their events after a restart"
            log.warning(message, self.name, queued_count)
        self._aborted.set()
        self._closed.wait(_ABORT_TIMEOUT_S)

    def _deliver_next_message(self) -> None:
        if message := self._feed.take(_MAINTENANCE_INTERVAL_S):
            self._is_sending = True
            if not self._send_with_retries(message):
                return
            self._is_sending = False
        self._sent_position = self._feed.position
        is_idle = self._feed.is_empty
        if (is_idle and not message) or time.monotonic() >= self._next_cursor_time:
            self._advance_cursor()
        if is_idle and not message:
            self.run_maintenance()

    def _advance_cursor(self) -> None:
        if self.cursor == self._sent_position:
            return
        try:
            self.flush()
            self.cursor = self._sent_position
        except OSError as error:
            self._mark_down(error)
        self._next_cursor_time = time.monotonic() + _CURSOR_INTERVAL_S

    def _send_with_retries(self, message: OutboundMessage) -> bool:
        """Return False if `close` aborted it."""
        retry_delay_s = _INITIAL_RETRY_DELAY_S
        while True:
            try:
                self.send(message)
            except PermanentDeliveryError as error:
                self._mark_down(error)
                self._rejected_count += 1
                return True
            except OSError as error:
                self._mark_down(error)
                self._advance_cursor()
                is_discarded = message.kind == "heartbeat"
                requested_delay_s = error.delay_s if isinstance(error, RetryAfterError) else 0
                if self._aborted.wait(max(requested_delay_s, 0 if is_discarded else retry_delay_s)):
                    return False
                if is_discarded:
                    return True
                retry_delay_s = min(2 * retry_delay_s, _MAX_RETRY_DELAY_S)
            else:
                if not self.is_up:
                    log.info("the sink %s is up; it has lost %d messages in total", self.name, self.lost)
                self.is_up = True
                self.sent += 1
                return True

    def _mark_down(self, error: Exception) -> None:
        if self.is_up:
            log.warning("the sink %s is down: %s", self.name, error)
        self.is_up = False
