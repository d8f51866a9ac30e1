"""Store the events of scanned files in the state directory, at the time of their recording."""

import os
import time
from collections.abc import Sequence

from fewsight.core.errors import FewsightError
from fewsight.core.events import Event, TrackedObject
from fewsight.imaging.recording_time import read_start_time
from fewsight.pipeline.pipeline import Pipeline
from fewsight.tracking.observations import EmbeddedCrop, EventRecord

_DEFAULT_CAMERA = "scan"


class ScanRecorder:
    """Call it in the order of the files and their frames.

    Args:
        pipeline: Its settings must have a state directory.
        camera: The name in the history and in reports. If empty, `scan`.
        start_time: The Unix time of the first file. Each later one starts where the previous video ended.
            If None, each file gives its own.
    """

    def __init__(self, pipeline: Pipeline, camera: str, start_time: float | None = None) -> None:
        self._recorder, self._camera = pipeline.create_event_recorder(), camera or _DEFAULT_CAMERA
        self._next_start_time, self._video_start_time = start_time, 0.0

    def start_video(self, path: str) -> None:
        try:
            self._video_start_time = read_start_time(path) if self._next_start_time is None else self._next_start_time
        except OSError:  # It was deleted while it was being read.
            self._video_start_time = time.time()

    def advance_video(self, end_s: float) -> None:
        """`end_s` is the time in the video at which its latest frame ends."""
        if self._next_start_time is not None:
            self._next_start_time = self._video_start_time + end_s

    def record_events(self, records: Sequence[EventRecord]) -> list[Event]:
        """Return the current video's events with `id`, `picture` and `group`. Their `time` stays the video's."""
        return self._recorder.record_events(self._camera, records, self._video_start_time)

    def record_still(self, path: str, objects: Sequence[tuple[TrackedObject, EmbeddedCrop]]) -> None:
        """Store each object as one that left, so that it is counted, and joins a group if it is unknown."""
        try:
            timestamp = os.stat(path).st_mtime if self._next_start_time is None else self._next_start_time
        except OSError:
            timestamp = time.time()
        records = [EventRecord(_create_left_event(tracked, timestamp), crop) for tracked, crop in objects]
        self._recorder.record_events(self._camera, records)

    def close(self) -> None:
        """Raises FewsightError if any event could not be stored."""
        self._recorder.close()
        if lost_count := self._recorder.lost_count:
            raise FewsightError(f"{lost_count} events could not be stored in the state directory")


def _create_left_event(tracked: TrackedObject, timestamp: float) -> Event:
    return Event(
        event="left",
        number=tracked.track,
        track=tracked.track,
        time=timestamp,
        box=tracked.box,
        region=tracked.region,
        verdict=tracked,
        duration=0.0,
        reason="stopped",
        because=tracked.because,
        size=tracked.size,
        metadata=tracked.metadata,
        anomaly=tracked.anomaly,
    )
