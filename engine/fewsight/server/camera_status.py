"""Publish changes of camera status, and the daemon's heartbeat."""

import itertools
import logging
import time
from collections.abc import Sequence
from typing import Any

from fewsight.config.settings import Settings
from fewsight.core.messages import CameraStatus, StatusMessage
from fewsight.server.camera_registry import CameraRegistry, CameraState
from fewsight.server.publisher import MessagePublisher

HEARTBEAT_INTERVAL_S = 5.0

_RATE_INTERVAL_S = 2.0
_BY_SEVERITY: tuple[CameraStatus, ...] = ("online", "dark", "frozen", "silent")

log = logging.getLogger(__name__)


class CameraStatusMonitor:
    """`frame_rates` has each camera's processed frames per second."""

    def __init__(self, registry: CameraRegistry, publisher: MessagePublisher) -> None:
        self._registry, self._publisher = registry, publisher
        self._published: dict[str, StatusMessage] = {}
        self._heartbeat_numbers, self._next_heartbeat_time = itertools.count(1), 0.0
        self._processed_counts: dict[str, int] = {}
        self._last_rate_time = time.perf_counter()
        self.frame_rates: dict[str, float] = {}

    def list_statuses(self) -> list[dict[str, Any]]:
        """Return the last published status of every camera and station, with the current time."""
        return [{**status, "time": time.time()} for status in self._published.values()]

    def publish_changes(self, settings: Settings) -> None:
        cameras = self._registry.list_cameras()
        statuses = {name: create_status(camera) for name, camera in cameras.items()}
        for name, station in settings.stations.items():
            statuses[name] = merge_statuses(name, [statuses[camera] for camera in station.cameras])
        previous, self._published = self._published, statuses
        for name in previous.keys() - statuses.keys():
            self._publisher.publish("status", {**previous[name], "status": "forgotten", "time": time.time()})
        for name, status in statuses.items():
            if status != previous.get(name):
                _log_change(previous.get(name), status)
                self._publisher.publish("status", {**status, "time": time.time()})

        now = time.perf_counter()
        if now >= self._next_heartbeat_time:
            self._next_heartbeat_time = now + HEARTBEAT_INTERVAL_S
            summary = {name: status["status"] for name, status in statuses.items()}
            heartbeat = {"heartbeat": next(self._heartbeat_numbers), "time": time.time(), "cameras": summary}
            self._publisher.publish("heartbeat", heartbeat)
        if (elapsed_s := now - self._last_rate_time) >= _RATE_INTERVAL_S:
            counts = {name: camera.counts.processed for name, camera in cameras.items()}
            self.frame_rates = {n: max(0, c - self._processed_counts.get(n, 0)) / elapsed_s for n, c in counts.items()}
            self._processed_counts, self._last_rate_time = counts, now


def create_status(camera: CameraState) -> StatusMessage:
    now = time.perf_counter()
    return {
        "camera": camera.stream.camera,
        "status": camera.health.get_status(now),
        "duplicate": camera.health.has_duplicate_sender(now),
        "expect": camera.stream.settings.expect,
    }


def merge_statuses(name: str, statuses: Sequence[StatusMessage]) -> StatusMessage:
    """A station has the most severe status of its cameras."""
    worst = max(statuses, key=lambda status: _BY_SEVERITY.index(status["status"]))
    return {**worst, "camera": name, "duplicate": any(status["duplicate"] for status in statuses)}


def _log_change(previous: StatusMessage | None, status: StatusMessage) -> None:
    if status["duplicate"] and not (previous and previous["duplicate"]):
        log.warning("two senders use the name %s; give each camera its own", status["camera"])
    if status["status"] != (previous["status"] if previous else "silent"):
        level = logging.INFO if status["status"] == "online" else logging.WARNING
        log.log(level, "the camera %s is %s", status["camera"], status["status"])
