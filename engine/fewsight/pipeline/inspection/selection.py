"""Select the crops to inspect, from a stream's frames, times and labels alone."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec import Struct

from fewsight.core.detections import CropMode
from fewsight.core.events import TrackedObject
from fewsight.imaging.thumbnails import compare_thumbnails, is_unchanged
from fewsight.tracking.observations import EmbeddedCrop, EventRecord, Observation

if TYPE_CHECKING:
    from fewsight.inspection.class_model import ClassModel

GetClassModel = Callable[[CropMode, str], "ClassModel | None"]

# An object that box association follows.
_MAX_CROP_COUNT = 3
_MIN_QUALITY_GAIN = 1.5  # Of a further crop over the last inspected one.
_NEW_SCENE_COSINE = 0.8  # Below it, in an abrupt frame, the box holds another object.

# A box whose object can be swapped for a look-alike. Differences are mean intensity levels of thumbnails.
_SWAP_COSINE, _SWAP_DIFFERENCE = 0.95, 6  # Between consecutive crops.
_UNCHANGED_COSINE = 0.99  # To the inspected crop.
_MIN_INTERVAL_S = 0.25  # While it changes gradually.
_MAX_AGE_S = 10.0  # Bounds the delay for damage that the change gate does not see.


class InspectionRequest(Struct, frozen=True, eq=False, weakref=True):
    """`embedded` has the pixels at the inspector's input size."""

    embedded: EmbeddedCrop
    model: "ClassModel"


Evidence = tuple[InspectionRequest, ...]  # Views of one object. Empty if it has not been inspected.


class ObjectView(Struct, frozen=True):
    """One object in one frame. `is_partial` means that it is entering or leaving."""

    tracked: TrackedObject
    observation: Observation
    embedded: EmbeddedCrop
    is_partial: bool
    is_abrupt: bool  # That of its frame.


class InspectionSelection(Struct):
    object_evidence: list[Evidence] = []
    event_evidence: list[Evidence] = []
    requests: list[InspectionRequest] = []  # The new ones.


@dataclass(slots=True)
class _TrackState:
    tracklet_id: int
    latest: EmbeddedCrop
    best: EmbeddedCrop
    is_swappable: bool = True
    is_outdated: bool = False  # Whether `latest` differs from the inspected crops.
    has_appeared: bool = False
    inspection_time: float = -math.inf
    evidence: dict[str, Evidence] = field(default_factory=dict)  # By label.


class InspectionSelector:
    """The selection for one stream. docs/architecture.md lists its rules."""

    def __init__(self) -> None:
        self._states: dict[int, _TrackState] = {}  # By track id.

    def select_for_objects(
        self,
        selection: InspectionSelection,
        views: Sequence[ObjectView],
        create_crop: Callable[[ObjectView], EmbeddedCrop],
        get_model: GetClassModel,
        now: float,
        *,
        is_exhaustive: bool,
    ) -> None:
        """`is_exhaustive` selects every object's current crop, as for a still or a trigger."""
        for view in views:
            state, label = self._update_state(view, create_crop, now), view.tracked.label
            evidence: Evidence = ()
            if label and (model := get_model(state.latest.crop.crop_mode, label)):
                if is_exhaustive and not state.is_swappable:
                    selection.requests.append(request := InspectionRequest(state.latest, model))
                    evidence = (request,)
                    state.evidence.setdefault(label, evidence)
                else:
                    if is_exhaustive:
                        state.evidence.clear()
                    is_due = state.has_appeared or bool(state.evidence) or state.is_swappable
                    evidence = _select_evidence(state, label, model, now, selection) if is_due else ()
            selection.object_evidence.append(evidence)

    def select_for_events(
        self,
        selection: InspectionSelection,
        events: Sequence[EventRecord],
        enlarge_crop: Callable[[EmbeddedCrop], EmbeddedCrop],
        get_model: GetClassModel,
        now: float,
    ) -> None:
        for record in events:
            event, state = record.event, self._states.get(record.event.track)
            if state is None:  # Inspection was switched on after the object was last in view.
                crop = enlarge_crop(record.best)
                state = self._states[event.track] = _TrackState(-1, crop, crop)
            model = event.label and get_model(state.latest.crop.crop_mode, event.label)
            evidence = _select_evidence(state, event.label, model, now, selection) if event.label and model else ()
            selection.event_evidence.append(evidence)
            state.has_appeared = event.event != "left"

    def clear_tracks(self) -> None:
        self._states.clear()

    def remove_ended_tracks(self, views: Sequence[ObjectView], tracklet_ids: Collection[int]) -> None:
        """Keep those that are in view, missed by the detector, or still to get their `left` event."""
        occupants = {view.observation.tracklet_id: view.tracked.track for view in views}
        self._states = {
            track_id: state
            for track_id, state in self._states.items()
            if state.has_appeared
            or (state.tracklet_id in tracklet_ids and occupants.get(state.tracklet_id, track_id) == track_id)
        }

    def _update_state(
        self, view: ObjectView, create_crop: Callable[[ObjectView], EmbeddedCrop], now: float
    ) -> _TrackState:
        observation, state = view.observation, self._states.get(view.tracked.track)
        if state is None:
            crop = create_crop(view)
            state = self._states[view.tracked.track] = _TrackState(observation.tracklet_id, crop, crop)
            state.is_swappable = not view.is_partial
        elif observation.is_new_crop:
            _add_crop(state, view, create_crop(view), now)
        if state.is_outdated and now - state.inspection_time >= _MIN_INTERVAL_S:
            _discard_evidence(state)
        return state


def _add_crop(state: _TrackState, view: ObjectView, crop: EmbeddedCrop, now: float) -> None:
    observation, previous, state.latest = view.observation, state.latest, crop
    is_followed = observation.link in ("trajectory", "position") or (
        observation.is_moving and observation.is_continuous
    )
    is_entering = previous.crop.is_truncated and not state.is_swappable
    state.is_swappable = not (is_followed or (observation.is_moving and (view.is_partial or is_entering)))
    if view.is_abrupt and previous.compute_cosine(crop) < _NEW_SCENE_COSINE:
        state.is_swappable = True
        _discard_evidence(state)
    elif not state.is_swappable:
        state.is_outdated = False
        if crop.crop.quality > state.best.crop.quality:
            state.best = crop
    elif not observation.is_continuous or _may_be_swapped(previous, crop):
        _discard_evidence(state)
    else:
        is_old = now - state.inspection_time >= _MAX_AGE_S
        is_same = is_unchanged(state.best.crop.thumbnail, crop.crop.thumbnail)
        state.is_outdated = is_old or not is_same or state.best.compute_cosine(crop) < _UNCHANGED_COSINE


def _may_be_swapped(previous: EmbeddedCrop, current: EmbeddedCrop) -> bool:
    difference, _ = compare_thumbnails(previous.crop.thumbnail, current.crop.thumbnail)
    return difference > _SWAP_DIFFERENCE or previous.compute_cosine(current) < _SWAP_COSINE


def _discard_evidence(state: _TrackState) -> None:
    state.best, state.is_outdated = state.latest, False
    state.evidence.clear()


def _select_evidence(
    state: _TrackState, label: str, model: "ClassModel", now: float, selection: InspectionSelection
) -> Evidence:
    """Return the inspections of the track against `model`, with a new one of its best crop if that is due."""
    evidence = tuple(request for request in state.evidence.get(label, ()) if request.model is model)
    if evidence:
        last, best = evidence[-1].embedded.crop, state.best.crop
        if last.is_truncated and not best.is_truncated:
            evidence = ()
        elif len(evidence) >= _MAX_CROP_COUNT or best.is_truncated or best.quality < _MIN_QUALITY_GAIN * last.quality:
            return evidence
    selection.requests.append(request := InspectionRequest(state.best, model))
    state.evidence[label], state.inspection_time = (*evidence, request), now
    return state.evidence[label]
