"""Turn tracks into `appeared`, `changed`, `crossed` and `left` events, with hysteresis."""

import math

from fewsight.config.thresholds import TRACKING
from fewsight.core.events import EndReason, Event, EventKind
from fewsight.core.geometry import compute_relative_shift
from fewsight.core.prediction import Prediction
from fewsight.tracking.line_counter import Crossing
from fewsight.tracking.observations import EventRecord
from fewsight.tracking.track import Track


class EventEmitter:
    """Collects the events of one stream. A frame counts as lasting `frame_interval`, which its owner updates."""

    def __init__(self) -> None:
        self.frame_interval = 0.0
        self._last_number = 0
        self._records: list[EventRecord] = []

    def drain_events(self) -> list[EventRecord]:
        records, self._records = self._records, []
        return records

    def is_confirmed(self, track: Track) -> bool:
        """Return whether a track has lasted long enough for events. One frame of a slow camera does."""
        if track.first_detection.is_static:
            return self._get_elapsed_s(track, track.outcome_start_time) >= TRACKING.confirmation_s
        if not track.is_confirmed and track.eligibility == "eligible":
            interval_s = self.frame_interval
            duration_s = track.duration_s + (interval_s if interval_s < math.inf else 0)
            min_hit_score = min(TRACKING.confirmation_s / interval_s, TRACKING.confirmation_observations)
            track.is_confirmed = (
                duration_s >= TRACKING.confirmation_s and track.hit_score >= max(min_hit_score, 1)
            ) or (
                track.hit_score >= max(TRACKING.fast_object_observations, track.observation_count / 2)
                and compute_relative_shift(track.first_detection.box, track.box) > 1
            )
        return track.is_confirmed

    def update_track(self, track: Track) -> None:
        """Emit any event that is due for a track in view."""
        prediction, emitted = track.prediction, track.last_emitted
        if prediction is None:
            return
        if emitted is not None and prediction.label == emitted.label:
            track.last_emitted = prediction
            if track.line_counter:  # A crossing waits while the label is in doubt.
                self._emit_crossings(track, prediction)
            return
        outcome_age_s = self._get_elapsed_s(track, track.outcome_start_time)
        if emitted is not None:
            is_doubtful = self._may_be_handheld(track, prediction)
            if outcome_age_s >= (TRACKING.good_crop_timeout_s if is_doubtful else TRACKING.change_confirmation_s):
                self._emit("changed", track, prediction)
        elif self.is_confirmed(track) and outcome_age_s >= TRACKING.confirmation_s:
            has_good_crop = not (track.best.crop.is_truncated or self._may_be_handheld(track, prediction))
            if has_good_crop or track.duration_s >= TRACKING.good_crop_timeout_s:
                self._emit("appeared", track, prediction)

    def end_track(self, track: Track, reason: EndReason) -> None:
        if track.eligibility == "adjacent" or (track.eligibility == "entering" and reason in ("silent", "stopped")):
            track.eligibility = "eligible"
        if track.last_emitted is None and track.prediction and self.is_confirmed(track):
            self._emit("appeared", track, track.prediction)  # It left before it had a good crop.
        if track.last_emitted:
            # The last frames of a static box show the object being removed, so they are ignored.
            latest = None if track.first_detection.is_static else track.prediction
            prediction = latest or track.last_emitted
            if track.line_counter:
                track.line_counter.finish(is_gone=reason == "gone")
                self._emit_crossings(track, prediction)
            self._emit("left", track, prediction, reason)

    def _get_elapsed_s(self, track: Track, start_time: float) -> float:
        return track.last_timing.stream_time - start_time + self.frame_interval

    def _may_be_handheld(self, track: Track, prediction: Prediction) -> bool:
        """An unknown object in a region is often a known one in a hand, until it is at rest and clearly unknown."""
        if not (track.first_detection.region and prediction.unknown):
            return False
        is_at_rest = self._get_elapsed_s(track, track.latest.crop.stream_time) >= TRACKING.confirmation_s
        return not (is_at_rest and prediction.unknown_score >= TRACKING.certain_unknown_score)

    def _emit_crossings(self, track: Track, prediction: Prediction) -> None:
        while track.line_counter and track.line_counter.crossings:
            self._emit("crossed", track, prediction, crossing=track.line_counter.crossings.pop(0))

    def _emit(
        self,
        kind: EventKind,
        track: Track,
        prediction: Prediction,
        reason: EndReason | None = None,
        crossing: Crossing | None = None,
    ) -> None:
        self._last_number += 1
        timing = track.first_timing if kind == "appeared" else track.last_timing
        event = Event(
            event=kind,
            number=self._last_number,
            track=track.id,
            time=crossing.timestamp if crossing else timing.timestamp,
            box=track.box,
            region=track.first_detection.region,
            verdict=prediction,
            previous=track.last_emitted.label if kind == "changed" and track.last_emitted else None,
            duration=track.duration_s if kind == "left" else None,
            reason=reason,
            line=crossing.line if crossing else None,
            direction=crossing.direction if crossing else None,
        )
        track.last_emitted = prediction
        self._records.append(EventRecord(event, track.best))
