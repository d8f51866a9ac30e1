"""Select the few crops of each track that are worth an expensive model, from the stream's frames and times alone."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import Struct

from fewsight.config.thresholds import TRACKING
from fewsight.core.detections import Detection
from fewsight.core.events import TrackedObject
from fewsight.core.typing import UInt8Array
from fewsight.pipeline.cascade.cuts import SAME_POSE_COSINE, UNRELATED_COSINE, CutDetector
from fewsight.tracking.boxes import compute_area
from fewsight.tracking.observations import EmbeddedCrop, EventRecord, Observation

_SAME_VIEW_COSINE = 0.87
_DUPLICATE_COSINE = 0.98
_MIN_REFRESH_INTERVAL_S = 0.5
_MAX_REFRESH_COUNT = 2  # Of one object. After that, only a view that is unrelated to its key crops gets one.
_MAX_KEY_CROPS = 4  # That a track remembers.
_MAX_PARTIAL_AREA_FRACTION = 0.5  # A larger box at the frame's edge is a close-up, not an object that enters.


class KeyCrop(Struct, frozen=True, eq=False, weakref=True):
    """A selected crop. Later frames refer to it until another is selected."""

    embedded: EmbeddedCrop
    track_id: int
    origin: "KeyCrop | None"  # The first key crop of the same object, if this is a further view.


class TrackView(Struct, frozen=True):
    """One track in one frame. `tracked` is the embedder's prediction, or None for the empty scene."""

    observation: Observation
    embedded: EmbeddedCrop
    track_id: int
    tracked: TrackedObject | None


class FrameContext(Struct, frozen=True):
    """`create_input` crops a detection from the frame. `is_exhaustive` selects every crop, as for a trigger."""

    stream_time: float
    area: int  # In pixels.
    is_exhaustive: bool
    is_abrupt: bool
    has_sender_boxes: bool
    create_input: Callable[[Detection], UInt8Array]


class KeyCropSelection(Struct):
    """The key crops of one frame. `inputs` has the pixels of each of `new_crops`."""

    view_crops: Sequence[KeyCrop | None] = ()  # For each view. None until it has one that resembles it.
    event_crops: list[KeyCrop] = []  # For each event.
    new_crops: list[KeyCrop] = []
    inputs: list[UInt8Array] = []


class _Candidate(NamedTuple):
    embedded: EmbeddedCrop
    pixels: UInt8Array  # Kept, because the frame is gone by the time that the track is confirmed.
    is_partial: bool


@dataclass(slots=True)
class _TrackState:
    track_id: int
    latest: _Candidate
    best: _Candidate
    cut_detector: CutDetector  # That of its tracklet.
    is_moving: bool = False
    key_crops: tuple[KeyCrop, ...] = ()  # The last one is in effect.
    selection_time: float = -math.inf
    refresh_count: int = 0
    cosines: dict[KeyCrop, float] = field(default_factory=dict)  # To `latest`.

    def get_cosine(self, key_crop: KeyCrop) -> float:
        if key_crop not in self.cosines:
            self.cosines[key_crop] = key_crop.embedded.compute_cosine(self.latest.embedded)
        return self.cosines[key_crop]

    def activate(self, key_crop: KeyCrop) -> None:
        self.key_crops = (*(other for other in self.key_crops if other is not key_crop), key_crop)[-_MAX_KEY_CROPS:]


class KeyCropSelector:
    """The selection for one stream. docs/architecture.md lists its rules."""

    def __init__(self) -> None:
        self._states: dict[int, _TrackState] = {}  # By track id.
        self._previous_states: dict[int, _TrackState] = {}  # By tracklet id.
        self._had_objects = True  # So that a stream's first frame is a scene cut.

    def select_crops(
        self,
        frame: FrameContext,
        views: Sequence[TrackView],
        events: Sequence[EventRecord],
        track_ids: Collection[int],
        tracklet_ids: Collection[int],
    ) -> KeyCropSelection:
        """`track_ids` and `tracklet_ids` are those that continue after the frame."""
        selection, now = KeyCropSelection(), frame.stream_time
        is_new_scene = frame.is_abrupt and self._are_mostly_unrelated(views)
        cuts = [self._update_state(frame, view) or is_new_scene for view in views]
        object_cuts = [is_cut for view, is_cut in zip(views, cuts, strict=True) if view.tracked]
        is_all_cut, had_objects, self._had_objects = all(object_cuts), self._had_objects, bool(object_cuts)
        for view, is_cut in zip(views, cuts, strict=True):
            state = self._states[view.track_id]
            is_given = frame.has_sender_boxes or view.observation.detection.is_static
            if frame.is_exhaustive:
                _select_for_trigger(state, now, selection, is_new_object=is_cut)
            elif not view.tracked:
                continue
            elif not is_cut:
                _refresh_crop(state, view.observation.detection, now, selection)
            elif (is_all_cut and had_objects) or (
                # Beside objects that continue, a detector's new box is often a false positive that is never confirmed.
                not state.latest.is_partial and (is_all_cut or is_given)
            ):
                _select_after_cut(state, now, selection)
        selection.event_crops = [self._select_for_event(record, now, selection) for record in events]
        if frame.is_exhaustive:
            selection.view_crops = selection.new_crops[: len(views)]
        else:
            selection.view_crops = [_get_resembling_crop(self._states[view.track_id]) for view in views]
        self._states = _keep_keys(self._states, track_ids)
        self._previous_states = _keep_keys(self._previous_states, tracklet_ids)
        return selection

    def end_tracks(self, events: Sequence[EventRecord]) -> KeyCropSelection:
        """Select for the events that end all tracks. The next frame starts a new scene."""
        selection = KeyCropSelection()
        selection.event_crops = [self._select_for_event(record, math.inf, selection) for record in events]
        self._states, self._previous_states, self._had_objects = {}, {}, True
        return selection

    def _are_mostly_unrelated(self, views: Sequence[TrackView]) -> bool:
        """Return whether most boxes that association has continued now hold something else."""
        pairs = [(self._previous_states.get(view.observation.tracklet_id), view.embedded) for view in views]
        cosines = [previous.latest.embedded.compute_cosine(embedded) for previous, embedded in pairs if previous]
        return 2 * sum(cosine < UNRELATED_COSINE for cosine in cosines) > len(cosines)

    def _update_state(self, frame: FrameContext, view: TrackView) -> bool:
        """Return whether the view is a cut: its tracklet is new, or now holds another object."""
        observation, embedded = view.observation, view.embedded
        previous, state = self._previous_states.get(observation.tracklet_id), self._states.get(view.track_id)
        if state and previous is state and embedded is state.latest.embedded:
            state.is_moving = observation.is_moving
            return False
        is_partial = is_partial_crop(embedded, frame.area)
        candidate = _Candidate(embedded, frame.create_input(observation.detection), is_partial)
        if previous is None:
            cut_detector, is_cut = CutDetector(embedded, is_partial=is_partial), state is None
        else:
            cut_detector = previous.cut_detector
            is_cut = cut_detector.detect_cut(
                observation, embedded, is_partial=is_partial, is_sender_box=frame.has_sender_boxes
            )
        if state is None:
            # The embedder may split a gradual change into several tracks, which then share their key crops.
            state = self._states[view.track_id] = (
                replace(previous, track_id=view.track_id, best=candidate)
                if previous and not (is_cut or observation.is_moving)
                else _TrackState(view.track_id, candidate, candidate, cut_detector)
            )
        if is_cut or embedded.crop.quality >= state.best.embedded.crop.quality:
            state.best = candidate
        state.latest, state.cosines = candidate, {}
        state.is_moving, state.cut_detector = observation.is_moving, cut_detector
        self._previous_states[observation.tracklet_id] = state
        return is_cut

    def _select_for_event(self, record: EventRecord, now: float, selection: KeyCropSelection) -> KeyCrop:
        kind, state = record.event.event, self._states[record.event.track]
        if not state.key_crops:
            is_latest_usable = not (state.is_moving or state.latest.is_partial)
            _select_crop(state, state.latest if is_latest_usable else state.best, now, selection, is_new_object=True)
        elif _has_better_crop(state):
            _select_crop(state, state.best, now, selection, is_new_object=False)
        elif kind == "appeared" or (kind == "changed" and state.refresh_count < _MAX_REFRESH_COUNT):
            # The crop at a cut often shows a hand or motion blur, and an inherited one may show another object.
            active = state.key_crops[-1]
            if _is_refreshable(state) and state.get_cosine(active) < SAME_POSE_COSINE:
                is_inherited = active.track_id != state.track_id
                _select_crop(state, state.latest, now, selection, is_new_object=is_inherited)
        return state.key_crops[-1]


def is_partial_crop(embedded: EmbeddedCrop, frame_area: int) -> bool:
    """Return whether the crop shows only a part of an object, as when it enters or leaves."""
    return embedded.crop.is_truncated and compute_area(embedded.crop.box) < _MAX_PARTIAL_AREA_FRACTION * frame_area


def _keep_keys(states: Mapping[int, _TrackState], keys: Collection[int]) -> dict[int, _TrackState]:
    return {key: states[key] for key in keys if key in states}


def _select_for_trigger(state: _TrackState, now: float, selection: KeyCropSelection, *, is_new_object: bool) -> None:
    """The crop of an object that is leaving answers the trigger, but does not replace its track's key crop."""
    if state.latest.is_partial and state.key_crops and not is_new_object:
        _add_crop(state, state.latest, selection, is_new_object=False)
    else:
        _select_crop(state, state.latest, now, selection, is_new_object=is_new_object)


def _select_after_cut(state: _TrackState, now: float, selection: KeyCropSelection) -> None:
    """An object that returns unchanged after an occlusion keeps its key crop."""
    state.cut_detector.is_latest_selected = True
    nearest = max(state.key_crops, key=state.get_cosine, default=None)
    if nearest and state.get_cosine(nearest) >= _DUPLICATE_COSINE:
        state.activate(nearest)
    else:
        _select_crop(state, state.latest, now, selection, is_new_object=True)


def _refresh_crop(state: _TrackState, detection: Detection, now: float, selection: KeyCropSelection) -> None:
    """Replace the key crop of an object that continues, if that crop is poor or outdated."""
    is_due = now - state.selection_time >= _MIN_REFRESH_INTERVAL_S
    if not state.key_crops:
        if detection.is_static:  # It faded in. A dynamic box waits for its first event.
            _select_crop(state, state.latest, now, selection, is_new_object=True)
        return
    active, has_budget = state.key_crops[-1], state.refresh_count < _MAX_REFRESH_COUNT
    if is_due and _has_better_crop(state):
        _select_crop(state, state.best, now, selection, is_new_object=False)
    elif _is_refreshable(state) and state.get_cosine(active) < _SAME_VIEW_COSINE:
        nearest = max(state.key_crops, key=state.get_cosine)
        cosine = state.get_cosine(nearest)
        if is_due and cosine < (_SAME_VIEW_COSINE if has_budget else UNRELATED_COSINE):
            _select_crop(state, state.latest, now, selection, is_new_object=cosine < UNRELATED_COSINE)
        elif cosine >= _SAME_VIEW_COSINE or state.get_cosine(active) < UNRELATED_COSINE:
            state.activate(nearest)


def _has_better_crop(state: _TrackState) -> bool:
    """Return whether the key crop is so truncated or blurred that the best crop should replace it."""
    active, best = state.key_crops[-1].embedded.crop, state.best.embedded.crop
    is_poor = active.quality < TRACKING.poor_quality_ratio * best.quality
    return is_poor and not state.best.is_partial and state.refresh_count < _MAX_REFRESH_COUNT


def _is_refreshable(state: _TrackState) -> bool:
    """Box association already links a moving object's views, but a stationary one may be replaced gradually."""
    return not (state.is_moving or state.latest.is_partial)


def _select_crop(
    state: _TrackState, candidate: _Candidate, now: float, selection: KeyCropSelection, *, is_new_object: bool
) -> None:
    state.activate(_add_crop(state, candidate, selection, is_new_object=is_new_object))
    state.best, state.selection_time = candidate, now
    state.refresh_count = 0 if is_new_object else state.refresh_count + 1


def _add_crop(
    state: _TrackState, candidate: _Candidate, selection: KeyCropSelection, *, is_new_object: bool
) -> KeyCrop:
    previous = state.key_crops[-1] if state.key_crops and not is_new_object else None
    key_crop = KeyCrop(candidate.embedded, state.track_id, previous and (previous.origin or previous))
    selection.new_crops.append(key_crop)
    selection.inputs.append(candidate.pixels)
    return key_crop


def _get_resembling_crop(state: _TrackState) -> KeyCrop | None:
    if not state.key_crops:
        return None
    active = state.key_crops[-1]
    return None if _is_refreshable(state) and state.get_cosine(active) < UNRELATED_COSINE else active
