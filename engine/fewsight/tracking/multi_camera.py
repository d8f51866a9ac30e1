"""Fuse the events of a station's cameras, so that each object gets one set of events."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from fewsight.classification.decision import fuse_predictions
from fewsight.config.thresholds import TRACKING
from fewsight.core.events import Direction, EventKind
from fewsight.core.prediction import Prediction
from fewsight.tracking.observations import EventRecord


@dataclass(slots=True, eq=False)
class _FusedTrack:
    start_time: float
    views: dict[str, EventRecord] = field(default_factory=dict)  # Each camera's latest event.
    id: int = 0
    last_emitted: Prediction | None = None
    crossings: list[EventRecord] = field(default_factory=list)  # Not yet emitted.
    directions: dict[str | None, Direction | None] = field(default_factory=dict)  # Of the last crossing of each line.


class StationEvent(Struct, frozen=True):
    """`record` has the fused prediction, and its other fields from the view that agrees with it best."""

    record: EventRecord
    views: dict[str, EventRecord]


class MultiCameraTracker:
    """The fused tracks of one station. Times are arrival times, because the cameras' clocks need not agree."""

    def __init__(self, cameras: Collection[str]) -> None:
        self._camera_count = len(cameras)
        self._tracks: list[_FusedTrack] = []  # Oldest first.
        self._last_event_number = 0
        self.last_track_id = 0  # Set it to continue the ids of an earlier run.

    def add_event(self, camera: str, record: EventRecord, now: float) -> None:
        """A camera's new object joins the oldest fused track that lacks that camera."""
        if record.event.event == "appeared":
            track = next((track for track in self._tracks if camera not in track.views), None)
            if track is None:
                self._tracks.append(track := _FusedTrack(now))
            track.views[camera] = record
        for track in self._tracks:
            if camera in track.views and track.views[camera].event.track == record.event.track:
                event = record.event
                if event.event != "crossed":
                    track.views[camera] = record
                elif track.directions.get(event.line) != event.direction:  # Cameras may have the same line.
                    track.directions[event.line] = event.direction
                    track.crossings.append(record)

    def collect_events(self, now: float, unknown_threshold: float) -> list[StationEvent]:
        """Return the events that are due. Call it after `add_event`, and after each timeout of an `appeared`."""
        events = []
        for track in list(self._tracks):
            if len(track.views) < self._camera_count and now - track.start_time < TRACKING.gather_timeout_s:
                break
            prediction = fuse_predictions([view.event.verdict for view in track.views.values()], unknown_threshold)
            # While most cameras still have an earlier object, the others have an occlusion or flicker.
            is_confirmed = track is self._tracks[0] or 2 * len(track.views) > self._camera_count
            if track.last_emitted is None and is_confirmed:
                track.id = self.last_track_id = self.last_track_id + 1
                events.append(self._emit("appeared", track, prediction))
            has_ended = self._has_ended(track, now)
            if track.last_emitted and track.last_emitted.label != prediction.label and not has_ended:
                events.append(self._emit("changed", track, prediction))
            while track.last_emitted and track.crossings:
                events.append(self._emit("crossed", track, prediction, track.crossings.pop(0)))
            if has_ended:
                events += [self._emit("left", track, prediction)] if track.last_emitted else []
                self._tracks.remove(track)
        return events

    def _has_ended(self, track: _FusedTrack, now: float) -> bool:
        """A majority of its views must have left. A later track that has lasted breaks a tie."""
        later_tracks = self._tracks[self._tracks.index(track) + 1 :]
        is_displaced = any(now - later.start_time >= TRACKING.displacement_timeout_s for later in later_tracks)
        left_count = sum(view.event.event == "left" for view in track.views.values())
        return 2 * left_count + is_displaced > len(track.views)

    def _emit(
        self, kind: EventKind, track: _FusedTrack, prediction: Prediction, crossing: EventRecord | None = None
    ) -> StationEvent:
        views = [view for view in track.views.values() if kind != "left" or view.event.event == "left"]
        self._last_event_number += 1
        primary = crossing or views[select_primary_view((view.event.verdict for view in views), prediction)]
        event = replace(
            primary.event,
            event=kind,
            number=self._last_event_number,
            track=track.id,
            verdict=prediction,
            previous=track.last_emitted.label if track.last_emitted and kind == "changed" else None,
        )
        track.last_emitted = prediction
        return StationEvent(EventRecord(event, primary.best), dict(track.views))


def select_primary_view(views: Iterable[Prediction], fused: Prediction) -> int:
    """Return the index of the most confident view among those that agree with `fused`, or among all."""
    ranks = [(view.label == fused.label, view.confidence) for view in views]
    return ranks.index(max(ranks))
