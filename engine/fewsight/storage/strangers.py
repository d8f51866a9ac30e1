"""The public API for reviewing groups of unknown objects."""

from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.core.prediction import UNKNOWN_LABEL
from fewsight.gallery.editor import add_images
from fewsight.storage.state_directory import get_default_state_directory
from fewsight.storage.unknown_store import Group, UnknownStore


class Strangers:
    """The groups of unknown objects observed with a gallery. It needs no model, and works beside a running daemon.

    Args:
        gallery: The gallery directory.
        state: The daemon's `--state`, if it has one.

    Raises:
        FewsightError: The gallery is missing, or the state directory cannot be opened.
    """

    def __init__(self, gallery: str | Path, state: str | Path | None = None) -> None:
        self._gallery = Path(gallery).expanduser()
        if not self._gallery.is_dir():
            raise FewsightError(f"no gallery directory at {gallery}")
        self.state_directory = Path(state or get_default_state_directory(gallery)).expanduser().absolute()
        self.store = UnknownStore(self.state_directory)

    def groups(self) -> list[Group]:
        """Return all groups, the most often observed first."""
        return self.store.list_groups()

    def name(self, group: int, label: str) -> list[Path]:
        """Move a group's crops into a new or existing class.

        Args:
            group: The group's id.
            label: The class.

        Returns:
            The paths of the new gallery images.

        Raises:
            FewsightError: The group does not exist, or `label` is not a valid directory name.
        """
        with self.store.open_write_transaction():  # It commits last, so the group survives a crash.
            jpegs = self.store.read_crops(group)
            self.store.delete_group(group)
            return add_images(self._gallery, label, jpegs, "seen")

    def reject(self, group: int) -> list[Path]:
        """Move a group's crops into `_unknown/` as negative examples, and return their paths."""
        return self.name(group, UNKNOWN_LABEL)

    def dismiss(self, group: int) -> None:
        """Delete a group and its crops."""
        self.store.delete_group(group)
