"""Correct the label of a stored object, and enroll its crop in that class."""

import contextlib
import time
from pathlib import Path

from fewsight.core.errors import FewsightError, NotFoundError
from fewsight.core.prediction import UNKNOWN_LABEL
from fewsight.gallery.editor import add_images
from fewsight.gallery.scanner import get_class_directory, normalize_label
from fewsight.storage.event_history import EventHistory, StoredObject
from fewsight.storage.event_schema import open_event_database
from fewsight.utils.filesystem import sync_directory


class CorrectionEditor:
    """Thread-safe. The stored events never change. An `event_id` is that of any of the object's events."""

    def __init__(self, gallery: Path, state_directory: Path, history: EventHistory) -> None:
        self._gallery, self._history = gallery.expanduser(), history
        self._database = open_event_database(state_directory.expanduser().absolute())

    def correct_object(self, event_id: int, label: str | None, enroll: bool | None = None) -> StoredObject:
        """Set an object's true label, in place of any earlier correction.

        Args:
            event_id: The object.
            label: A new or existing class, `_empty` for no object, or None or `_unknown` for an unknown one.
            enroll: Whether the crop joins that class. None enrolls a crop that is still stored, if `label` differs
                from the prediction or the object was anomalous.

        Raises:
            FewsightError: The event does not exist, `label` is invalid, or `enroll` is set and the crop is gone.
        """
        class_label = normalize_label(
            get_class_directory(self._gallery, UNKNOWN_LABEL if label is None else label).name
        )
        true_label = None if class_label == UNKNOWN_LABEL else class_label
        new_path = None
        try:
            with self._database.open_transaction(is_write=True) as connection:
                stored = self._history.get_object(event_id)
                jpeg = self._history.read_image(stored.id)
                if enroll and jpeg is None:
                    raise FewsightError(f"the image of event {event_id} is no longer stored, so it cannot be enrolled")
                earlier_paths = self._find_enrolled_paths(stored)
                is_new_example = true_label != stored.message["label"] or stored.message.get("anomalous")
                if jpeg and (is_new_example if enroll is None else enroll):
                    (new_path,) = add_images(self._gallery, class_label, [jpeg], f"event-{stored.id}")
                connection.execute(
                    "UPDATE objects SET label = ?, is_reviewed = 1 WHERE id = ?", (true_label, stored.id)
                )
                values = stored.id, time.time(), new_path and new_path.name
                connection.execute("INSERT OR REPLACE INTO corrections VALUES (?, ?, ?)", values)
        except BaseException:
            if new_path and new_path not in earlier_paths:
                _delete_image(new_path)
            raise
        for path in earlier_paths:
            if path != new_path:
                _delete_image(path)
        return self._history.get_object(stored.id)

    def undo_correction(self, event_id: int) -> None:
        """Restore the predicted label, and delete the enrolled crop from the gallery."""
        with self._database.open_transaction(is_write=True) as connection:
            stored = self._history.get_object(event_id)
            if stored.correction is None:
                raise NotFoundError(f"event {event_id} has no correction")
            for path in self._find_enrolled_paths(stored):  # Before the commit, so that a retry follows a crash.
                _delete_image(path)
            connection.execute("UPDATE objects SET label = predicted_label, is_reviewed = 0 WHERE id = ?", (stored.id,))
            connection.execute("DELETE FROM corrections WHERE object_id = ?", (stored.id,))

    def _find_enrolled_paths(self, stored: StoredObject) -> list[Path]:
        """Search every class, because the crop's class may have been renamed."""
        return list(self._gallery.glob(f"*/event-{stored.id}-*.jpg"))


def _delete_image(path: Path) -> None:
    path.unlink(missing_ok=True)
    sync_directory(path.parent)
    with contextlib.suppress(OSError):  # It succeeds only if the class had nothing else.
        path.parent.rmdir()
