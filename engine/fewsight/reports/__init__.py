"""Reports on the event store: counts by class, camera and interval, in several formats."""

DEFAULT_MAX_REJECTS, MAX_REJECTS = 200, 5000
