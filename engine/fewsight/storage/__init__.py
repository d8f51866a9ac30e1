"""The state directory: the event store, and groups of unknown objects."""
