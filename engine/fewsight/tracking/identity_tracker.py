"""Decide which object each observation belongs to, and accumulate its class probabilities."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from msgspec import Struct

from fewsight.classification.decision import decide_prediction
from fewsight.classification.query_window import NO_SLOT
from fewsight.config.thresholds import SIMILARITY, TRACKING
from fewsight.core.events import EndReason, TrackedObject
from fewsight.core.geometry import Line, Size
from fewsight.core.prediction import UNKNOWN_LABEL, ClassProbabilities, Prediction, get_outcome
from fewsight.imaging.thumbnails import is_mostly_unchanged
from fewsight.tracking.boxes import compute_area
from fewsight.tracking.clock import FrameTiming
from fewsight.tracking.continuity import are_correlated
from fewsight.tracking.event_emitter import EventEmitter
from fewsight.tracking.observations import EmbeddedCrop, EventRecord, Link, Observation
from fewsight.tracking.track import Track

_STATIONARY_DECAY_S: dict[Link, float] = {"position": TRACKING.resting_decay_s}


class Query(Struct, frozen=True):
    """An observation that the classifier must score."""

    observation: Observation
    embedded: EmbeddedCrop
    window_slot: int  # The entry of the query window that it replaces, or NO_SLOT.
    similarity: float  # Normalized, to the latest crop of its tracklet's track; 0 without a track.
    is_linked_by_motion: bool  # Whether box association links it to that track.


class ClassifiedQuery(Struct, frozen=True):
    query: Query
    probabilities: ClassProbabilities
    window_slot: int


class IdentityTracker:
    """The tracks of one stream. For each frame, call `select_queries`, classify them, and call `update`.

    Set `last_track_id` to continue the ids of an earlier run.
    """

    def __init__(self, unknown_threshold: float = 0.5) -> None:
        self._unknown_threshold = unknown_threshold
        self._normalize_similarity: Callable[[float], float] = float
        self.last_track_id = self._frame_index = 0
        self._tracks: dict[int, Track] = {}  # By tracklet id.
        self._occluded: dict[int, Track] = {}  # Emitted and then displaced from their tracklet. They may return.
        self._emitter = EventEmitter()

    def get_track_id(self, tracklet_id: int) -> int:
        """Return the id of the track that an observation of the last frame belongs to."""
        return self._tracks[tracklet_id].id

    def list_track_ids(self) -> list[int]:
        """Return the tracks that may still get an event: those in view, missed or occluded."""
        return [track.id for track in self._iterate_tracks()]

    def reset_evidence(self, normalize_similarity: Callable[[float], float] = float) -> None:
        """Continue with another gallery and its similarity scale. Objects in view are classified again."""
        self._normalize_similarity = normalize_similarity
        for track in self._iterate_tracks():
            track.clear_evidence()
            track.window_slot, track.is_stale = NO_SLOT, True

    def set_unknown_threshold(self, unknown_threshold: float) -> None:
        if unknown_threshold != self._unknown_threshold:
            self._unknown_threshold = unknown_threshold
            for track in self._iterate_tracks():
                track.is_stale = True

    def select_queries(self, observations: Sequence[Observation], crops: Mapping[int, EmbeddedCrop]) -> list[Query]:
        """Return a query for each observation that its track has not yet scored. `crops` is by tracklet id."""
        queries = []
        for observation in observations:
            track, embedded = self._tracks.get(observation.tracklet_id), crops[observation.tracklet_id]
            if track is None:
                queries.append(Query(observation, embedded, NO_SLOT, 0.0, False))
            elif embedded is not track.latest or track.is_stale:
                similarity = self._compute_similarity(track, embedded)
                is_linked = _is_linked(track, observation, embedded, similarity)
                slot = track.window_slot if is_linked or similarity > SIMILARITY.same_instance else NO_SLOT
                queries.append(Query(observation, embedded, slot, similarity, is_linked))
        return queries

    def update(
        self,
        observations: Sequence[Observation],
        classified: Mapping[int, ClassifiedQuery],
        active_ids: Collection[int],
        timing: FrameTiming,
        *,
        is_triggered: bool = False,
        lines: Mapping[str, Line] | None = None,
        frame_size: Size = (0, 0),
    ) -> tuple[list[TrackedObject], list[EventRecord]]:
        """Return a frame's objects and events.

        Args:
            observations: All of the frame's observations.
            classified: The scored queries, by tracklet id.
            active_ids: The tracklets that continue, whether or not this frame has them.
            timing: The frame's times.
            is_triggered: If so, each object has the prediction of its own crop, and not that of its track.
            lines: The camera's counting lines, by name.
            frame_size: Required with `lines`.
        """
        self._emitter.frame_interval = timing.frame_interval
        self._frame_index += 1
        for tracklet_id in [tracklet_id for tracklet_id in self._tracks if tracklet_id not in active_ids]:
            self._end_tracklet(tracklet_id, "gone")
        objects = []
        for observation in observations:
            tracklet_id, detection = observation.tracklet_id, observation.detection
            if tracklet_id in classified:
                self._tracks[tracklet_id] = self._assign_track(classified[tracklet_id], timing)
            track = self._tracks[tracklet_id]
            track.box, track.last_timing = detection.box, timing
            if observation.smoothed_box:
                self._update_dynamic(track, observation, timing, lines, frame_size)
            if tracklet_id in self._occluded:
                self._expire_occluded(tracklet_id, track)
            self._emitter.update_track(track)
            prediction = track.prediction
            if is_triggered:
                prediction = decide_prediction(classified[tracklet_id].probabilities, self._unknown_threshold)
            if prediction:
                objects.append(TrackedObject.from_prediction(prediction, detection, track.id))
        return objects, self._emitter.drain_events()

    def end_tracks(self, reason: EndReason) -> list[EventRecord]:
        for tracklet_id in list(self._tracks):
            self._end_tracklet(tracklet_id, reason)
        return self._emitter.drain_events()

    def _iterate_tracks(self) -> Iterable[Track]:
        return itertools.chain(self._tracks.values(), self._occluded.values())

    def _update_dynamic(
        self,
        track: Track,
        observation: Observation,
        timing: FrameTiming,
        lines: Mapping[str, Line] | None,
        frame_size: Size,
    ) -> None:
        """Count the detection toward confirmation, and follow the paths of all objects in its box."""
        if not track.is_confirmed:
            track.count_detection(observation, self._frame_index)
        if lines and observation.smoothed_box:
            track.get_line_counter().add_box(observation.smoothed_box, timing, lines, frame_size)
        for tracklet_id, box in observation.occluded_boxes:
            if member := self._tracks.get(tracklet_id):
                if member.eligibility == "adjacent":
                    member.eligibility = "ineligible"
                if lines:
                    member.get_line_counter().add_box(box, timing, lines, frame_size)

    def _compute_similarity(self, track: Track, embedded: EmbeddedCrop) -> float:
        return self._normalize_similarity(track.latest.compute_cosine(embedded))

    def _end_tracklet(self, tracklet_id: int, reason: EndReason) -> None:
        for track in (self._occluded.pop(tracklet_id, None), self._tracks.pop(tracklet_id)):
            if track:
                self._emitter.end_track(track, reason)

    def _expire_occluded(self, tracklet_id: int, occluder: Track) -> None:
        occluded_s = occluder.last_timing.stream_time - self._occluded[tracklet_id].last_timing.stream_time
        if occluded_s > TRACKING.occlusion_timeout_s or self._emitter.is_confirmed(occluder):
            self._emitter.end_track(self._occluded.pop(tracklet_id), "replaced" if occluder.prediction else "gone")

    def _assign_track(self, classified: ClassifiedQuery, timing: FrameTiming) -> Track:
        """Add a scored crop to its tracklet's track, or to the one that replaces it."""
        query, probabilities = classified.query, classified.probabilities
        observation, embedded = query.observation, query.embedded
        crop_prediction = decide_prediction(probabilities, self._unknown_threshold)
        track = self._tracks.get(observation.tracklet_id)
        may_be_swapped = track is not None and _may_be_swapped(track, query, timing)
        if track is None or not _continues_track(track, classified, crop_prediction, may_be_swapped):
            track = self._replace_track(track, classified, crop_prediction, timing)
        elif _is_redundant_part(track, observation, embedded):
            track.latest, track.window_slot = embedded, classified.window_slot
            return track
        if may_be_swapped and not _confirms_track(track, classified, crop_prediction):
            track.clear_evidence()

        decay_s = _STATIONARY_DECAY_S.get(observation.link, TRACKING.stationary_decay_s)
        mean = track.add_evidence(embedded, probabilities, math.inf if observation.is_moving else decay_s)
        prediction = crop_prediction if mean is probabilities else decide_prediction(mean, self._unknown_threshold)
        if get_outcome(prediction) != get_outcome(track.prediction):
            # A stationary object that a new gallery or threshold relabels does not flicker, so need not wait.
            is_relabeled = track.is_stale and not observation.is_moving
            track.outcome_start_time = (track.first_timing if is_relabeled else timing).stream_time
        track.prediction, track.window_slot, track.is_stale = prediction, classified.window_slot, False
        # Crops of a static box have equal quality, and the one at its `appeared` event is the most stable.
        is_unconfirmed_static = track.first_detection.is_static and track.last_emitted is None
        if is_unconfirmed_static or embedded.crop.quality > track.best.crop.quality:
            track.best = embedded
        return track

    def _replace_track(
        self, previous: Track | None, classified: ClassifiedQuery, prediction: Prediction | None, timing: FrameTiming
    ) -> Track:
        """Return the occluded track if it has returned, or else a new one."""
        query = classified.query
        tracklet_id, detection, embedded = query.observation.tracklet_id, query.observation.detection, query.embedded
        occluded = self._occluded.get(tracklet_id)
        if occluded and _is_same_object(occluded, classified, prediction, self._compute_similarity(occluded, embedded)):
            return self._occluded.pop(tracklet_id)
        if previous and previous.last_emitted:
            self._occluded[tracklet_id] = previous
        elif previous and not (query.similarity >= SIMILARITY.related and _was_handheld(previous, prediction)):
            self._emitter.end_track(previous, "replaced" if prediction else "gone")
        self.last_track_id += 1
        return Track(
            id=self.last_track_id,
            first_detection=detection,
            box=detection.box,
            latest=embedded,
            best=embedded,
            first_timing=timing,
            last_timing=timing,
            outcome_start_time=timing.stream_time,
        )


def _is_linked(track: Track, observation: Observation, embedded: EmbeddedCrop, similarity: float) -> bool:
    """Return whether box association links the crop to `track`, so that the two need not be alike."""
    if observation.link != "proximity":
        return observation.link != "appearance"
    if similarity >= SIMILARITY.related:
        return True
    if observation.is_continuous:
        return _is_poor_pair(track, embedded)
    return observation.is_moving and (_is_leaving(track, embedded) or _is_entering(track, embedded))


def _is_leaving(track: Track, embedded: EmbeddedCrop) -> bool:
    """Return whether the frame's edge hides a part of what `track` has a complete crop of."""
    crop, best = embedded.crop, track.best.crop
    return crop.is_truncated and not best.is_truncated and compute_area(crop.box) < compute_area(best.box)


def _is_entering(track: Track, embedded: EmbeddedCrop) -> bool:
    """Return whether `track` has only parts of an object, and the crop shows clearly more."""
    crop, best = embedded.crop, track.best.crop
    has_grown = compute_area(track.latest.crop.box) < TRACKING.min_coverage * compute_area(crop.box)
    return best.is_truncated and (has_grown or not crop.is_truncated)


def _continues_track(
    track: Track, classified: ClassifiedQuery, prediction: Prediction | None, may_be_swapped: bool
) -> bool:
    """Return whether the crop, which has `prediction`, shows the object of `track`."""
    query = classified.query
    link, crop = query.observation.link, query.embedded.crop
    if not query.is_linked_by_motion:
        return _is_same_object(track, classified, prediction, query.similarity)
    if link == "trajectory" or not may_be_swapped or _is_entering(track, query.embedded):
        return True
    if not _contradicts_track(track, classified.probabilities, prediction) and query.similarity >= SIMILARITY.related:
        return True
    if link == "proximity":
        return False
    # Light, glare and a box's jitter change an embedding, but keep the pixels correlated.
    return _is_poor_pair(track, query.embedded) or are_correlated(track.latest.crop.thumbnail, crop.thumbnail)


def _is_redundant_part(track: Track, observation: Observation, embedded: EmbeddedCrop) -> bool:
    """Return whether the crop is a part of a followed object, of which `track` has a complete one."""
    return _is_leaving(track, embedded) and observation.link in ("trajectory", "position") and not track.is_stale


def _confirms_track(track: Track, classified: ClassifiedQuery, prediction: Prediction | None) -> bool:
    """Return whether a followed object's earlier crops still count, although its pixels were not continuous."""
    return (
        classified.query.observation.link in ("trajectory", "position")
        and classified.query.similarity > SIMILARITY.same_instance
        and bool(prediction and track.prediction and prediction.nearest == track.prediction.nearest)
        and not _contradicts_track(track, classified.probabilities, prediction)
    )


def _is_poor_pair(track: Track, embedded: EmbeddedCrop) -> bool:
    """Return whether the new or the latest crop is too truncated or blurred for their similarity to count."""
    old, new = track.latest.crop, embedded.crop
    min_quality = TRACKING.poor_quality_ratio * track.best.crop.quality
    return old.is_truncated or new.is_truncated or min(old.quality, new.quality) < min_quality


def _may_be_swapped(track: Track, query: Query, timing: FrameTiming) -> bool:
    """Return whether the crop may show another object. Leaving the frame does not count, nor does a sudden blur."""
    crop, best = query.embedded.crop, track.best.crop
    if query.observation.is_continuous or _is_leaving(track, query.embedded):
        return False
    follows_gap = timing.stream_time - track.last_timing.stream_time > TRACKING.max_continuous_gap_s
    is_blurred = crop.is_truncated == best.is_truncated and crop.quality < TRACKING.poor_quality_ratio * best.quality
    return follows_gap or not is_blurred


def _is_same_object(
    track: Track, classified: ClassifiedQuery, prediction: Prediction | None, similarity: float
) -> bool:
    """Decide identity by appearance. `prediction` and `similarity` are those of the new crop."""
    if (prediction is None) != (track.prediction is None):
        return False
    if similarity > SIMILARITY.same_instance:  # A shared background can cause this, so the classifier has a veto.
        return not _contradicts_track(track, classified.probabilities, prediction)
    # A hand over a corner changes the embedding, but neither the label nor most of the pixels.
    return (
        similarity >= SIMILARITY.related
        and bool(prediction and prediction.label)
        and get_outcome(prediction) == get_outcome(track.prediction)
        and is_mostly_unchanged(track.latest.crop.thumbnail, classified.query.embedded.crop.thumbnail)
    )


def _contradicts_track(track: Track, probabilities: ClassProbabilities, prediction: Prediction | None) -> bool:
    outcome = get_outcome(track.prediction)
    probability = probabilities.unknown if outcome == UNKNOWN_LABEL else probabilities.labels.get(outcome, 0)
    return not track.is_stale and probability < TRACKING.min_outcome_probability and get_outcome(prediction) != outcome


def _was_handheld(track: Track, successor: Prediction | None) -> bool:
    """A track that turns into a known object was that object in a hand. In a region, that may take several steps."""
    if successor is None:
        return False
    is_unknown_in_region = bool(track.first_detection.region) and get_outcome(track.prediction) == UNKNOWN_LABEL
    return not successor.unknown or is_unknown_in_region
