"""Attach the results of inspections to a stream's objects and events."""

import math
import statistics
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from fewsight.config.thresholds import TRACKING
from fewsight.core.anomaly import Inspection
from fewsight.core.events import NOT_INSPECTED, Anomaly, Event, Subject, TrackedObject, attach_anomaly
from fewsight.core.geometry import Box, map_box
from fewsight.pipeline.inspection.selection import Evidence, InspectionRequest
from fewsight.tracking.clock import FrameTiming
from fewsight.tracking.observations import EmbeddedCrop, EventRecord

_UNIT_BOX = (0, 0, 1, 1)


def create_anomaly(inspection: Inspection, inspected: EmbeddedCrop, box: Box, threshold: float) -> Anomaly:
    """Locate an inspection of the crop `inspected` on the same object in `box`."""
    detection, is_anomalous = inspected.crop.detection, inspection.is_anomalous(threshold)
    heat_map_box = map_box(detection.crop_box, detection.box, box)
    anomaly_box = map_box(inspection.relative_box, _UNIT_BOX, heat_map_box) if is_anomalous else None
    return Anomaly(inspection.score, is_anomalous, anomaly_box, heat_map_box, inspection.heat_map)


@dataclass(slots=True)
class _ConfirmedTrack:
    record: EventRecord  # Its latest event.
    evidence: Evidence  # The latest that agrees with that event.
    change_start_time: float = math.inf  # The stream time since which `anomalous` has differed from the event's.


class AnomalyTracker:
    """The inspections of one stream. An object whose `anomalous` changes for long enough gets a `changed` event."""

    def __init__(self) -> None:
        self._inspections: weakref.WeakKeyDictionary[InspectionRequest, Inspection] = weakref.WeakKeyDictionary()
        self._tracks: dict[int, _ConfirmedTrack] = {}  # By track id.
        self._last_number = self._added_count = 0

    def add_inspections(self, requests: Sequence[InspectionRequest], inspections: Sequence[Inspection]) -> None:
        self._inspections.update(zip(requests, inspections, strict=True))

    def apply_evidence(
        self, subject: Subject, evidence: Evidence, threshold: float
    ) -> tuple[Subject, EmbeddedCrop | None]:
        """Return `subject` with its anomaly, and the crop of its heat map."""
        if not evidence:
            return attach_anomaly(subject, NOT_INSPECTED), None
        # The mean, because a maximum would multiply the false alarms.
        score = statistics.fmean([self._inspections[request].score for request in evidence])
        worst = max(evidence, key=lambda request: self._inspections[request].score)
        anomaly = create_anomaly(replace(self._inspections[worst], score=score), worst.embedded, subject.box, threshold)
        return attach_anomaly(subject, anomaly), worst.embedded

    def update_event(self, record: EventRecord, evidence: Evidence, threshold: float) -> EventRecord:
        """Return the record with its anomaly, and with the inspected crop as its image."""
        event, track = record.event, self._tracks.pop(record.event.track, None)
        is_removal = event.event == "left" and not _is_same_view(evidence, track)
        if track and is_removal and track.record.event.label == event.label:
            evidence = track.evidence  # The last frames of a fixed box show the object being removed.
        event, crop = self.apply_evidence(event, evidence, threshold)
        record = self.renumber_event(EventRecord(event, crop or record.best))
        if event.event != "left":
            self._tracks[event.track] = _ConfirmedTrack(record, evidence)
        return record

    def renumber_event(self, record: EventRecord) -> EventRecord:
        """Leave room for the events that `collect_changes` has added."""
        self._last_number = record.event.number + self._added_count
        return replace(record, event=replace(record.event, number=self._last_number))

    def collect_changes(
        self, objects: Iterable[tuple[TrackedObject, Evidence, EmbeddedCrop | None]], timing: FrameTiming
    ) -> list[EventRecord]:
        records = []
        for tracked, evidence, crop in objects:
            track = self._tracks.get(tracked.track)
            if not (track and crop and tracked.label == track.record.event.label):
                continue
            if bool(tracked.anomalous) != bool(track.record.event.anomalous):
                track.change_start_time = min(track.change_start_time, timing.stream_time)
                if (
                    timing.stream_time - track.change_start_time + timing.frame_interval
                    < TRACKING.change_confirmation_s
                ):
                    continue
                track.record = EventRecord(self._create_change(track.record, tracked, timing), crop)
                records.append(track.record)
            track.evidence, track.change_start_time = evidence, math.inf
        return records

    def clear_tracks(self) -> None:
        self._tracks.clear()

    def _create_change(self, previous: EventRecord, tracked: TrackedObject, timing: FrameTiming) -> Event:
        self._last_number += 1
        self._added_count += 1
        return replace(
            previous.event,
            event="changed",
            number=self._last_number,
            time=timing.timestamp,
            box=tracked.box,
            previous=tracked.label,
            line=None,
            direction=None,
            because=tracked.because,
            size=tracked.size,
            anomaly=tracked.anomaly,
        )


def _is_same_view(evidence: Evidence, track: _ConfirmedTrack | None) -> bool:
    """Return whether `evidence` extends the track's, or completes a truncated one, as for a followed object."""
    if not (track and track.evidence):
        return True
    return track.evidence[0] in evidence or track.evidence[0].embedded.crop.is_truncated
