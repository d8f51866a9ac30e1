"""Generated events for the event store, which need no model."""

import contextlib

from fewsight.core.events import Event
from fewsight.core.messages import serialize_event
from fewsight.core.prediction import Candidate, Prediction
from fewsight.storage.event_schema import CROP_IMAGE_KIND, NearestImage
from fewsight.storage.event_store import EventImage, EventStore, NewEvent, create_image_name

START_TIME = 1.8e9

_OTHER_CANDIDATES = [Candidate(f"other class {index}", 0.01 / index) for index in range(1, 5)]
_NEAREST_IMAGES = [NearestImage(label, f"{label}/photo-0123456789ab.jpg", 0.3) for label, _ in _OTHER_CANDIDATES[:3]]


def open_store(state_directory, **options):
    return contextlib.closing(EventStore(state_directory, **options))


def create_new_event(store, kind, label="gear", *, camera="belt", track=1, time=START_TIME, jpeg=None, **fields):
    """Return an event of realistic size, with the next id of `store`. `fields` are further attributes of `Event`."""
    nearest = label or "gear"
    prediction = Prediction(
        label, label is None, 0.02, nearest, 0.9, [Candidate(nearest, 0.9), *_OTHER_CANDIDATES], False
    )
    event_id, number = store.allocate_event_id(), fields.pop("number", 1)
    file_name = create_image_name(event_id) if jpeg else None
    fields |= {"id": event_id, "picture": file_name and store.format_image_path(file_name)}
    if "because" in fields:
        fields["size"] = 90.0
    event = Event(kind, number, track, time, (10.5, 20.5, 110.5, 220.5), None, prediction, **fields)
    images = [EventImage(CROP_IMAGE_KIND, jpeg, file_name)] if jpeg else []
    return NewEvent({"camera": camera, **serialize_event(event)}, images, _NEAREST_IMAGES)


def append_event(store, *arguments, **fields):
    """Store one event, and return its message."""
    return store.append_events([create_new_event(store, *arguments, **fields)])[0]
