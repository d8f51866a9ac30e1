"""A running daemon's operations on its gallery. A change is in effect when its call returns."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fewsight.core.anomaly import MIN_CALIBRATION_IMAGES
from fewsight.core.errors import NotFoundError
from fewsight.core.events import ClassMetadata
from fewsight.evaluation.gallery_audit import GalleryWarning
from fewsight.gallery.editor import GalleryEditor
from fewsight.gallery.scanner import escape_surrogates
from fewsight.gallery.trash import Removal
from fewsight.pipeline.pipeline import Pipeline
from fewsight.storage.strangers import Strangers
from fewsight.storage.unknown_store import Group


class GalleryService:
    """Thread-safe. Image paths are relative to the gallery."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._classifiers, settings = pipeline, pipeline.classifiers, pipeline.settings
        assert settings.state
        self.state_directory = settings.state
        self._editor = GalleryEditor(settings.gallery, settings.state)
        self._unknowns = Strangers(settings.gallery, settings.state)
        # Their arguments are cache keys, which change when the result would.
        self._index_images_cached = functools.lru_cache(1)(self._index_images)
        self._audit_cached = functools.lru_cache(1)(self._audit_gallery)

    def list_classes(self) -> dict[str, list[str]]:
        paths_by_label = self._classifiers.get_gallery().paths
        return {label: self._make_relative(paths) for label, paths in sorted(paths_by_label.items())}

    def resolve_image(self, relative_path: str) -> str:
        """Look the path up among the loaded images, so that none can lead outside the gallery."""
        if path := self._index_images_cached(self._classifiers.version).get(relative_path):
            return path
        raise NotFoundError("the gallery has no such image")

    def add_images(self, label: str, jpegs: Sequence[bytes]) -> list[str]:
        paths = self._editor.add(label, jpegs)
        self._classifiers.reload_if_changed()
        return self._make_relative(paths)

    def rename_class(self, old_label: str, new_label: str) -> None:
        self._editor.rename(old_label, new_label)
        self._classifiers.reload_if_changed()

    def list_metadata(self) -> dict[str, ClassMetadata]:
        """Return the metadata that results carry, for every class. It may be empty."""
        return {label: {} for label in self._classifiers.get_gallery().labels} | self._classifiers.metadata.by_label

    def read_metadata(self, label: str) -> ClassMetadata:
        return self._editor.read_metadata(label)

    def set_metadata(self, label: str, values: Mapping[str, Any], *, merge: bool) -> ClassMetadata:
        metadata = self._editor.set_metadata(label, values, merge=merge)
        self._classifiers.reload_if_changed()
        return metadata

    def move_to_trash(self, label: str, image_path: str | None) -> Removal:
        removal = self._editor.remove(label, image_path)
        self._classifiers.reload_if_changed()
        return self._escape_path(removal)

    def delete_permanently(self, label: str, image_path: str | None) -> None:
        self._editor.delete_permanently(label, image_path)
        self._classifiers.reload_if_changed()

    def purge_removal(self, removal_id: str) -> None:
        self._editor.purge_removal(removal_id)

    def list_removals(self) -> list[Removal]:
        return [self._escape_path(removal) for removal in self._editor.list_removals()]

    def undo_removal(self, removal_id: str) -> None:
        self._editor.undo(removal_id)
        self._classifiers.reload_if_changed()

    def list_warnings(self) -> list[GalleryWarning]:
        """Return any load error, the unreadable images and metadata, and the audit's warnings."""
        load_error = self._classifiers.load_error
        warnings = [GalleryWarning("not loaded", [], load_error)] if load_error else []
        for path, cause in self._classifiers.get_gallery().skipped.items():
            warnings.append(
                GalleryWarning("unreadable", [], f"{self._editor.get_relative_path(path)} is skipped: {cause}")
            )
        for label, error in self._classifiers.metadata.errors.items():
            message = escape_surrogates(error.replace(f"{self._editor.root}/", ""))
            warnings.append(GalleryWarning("unreadable", [label], message))
        class_models = self._classifiers.get_class_models()
        if labels := [label for label, model in class_models.items() if model.image_count < MIN_CALIBRATION_IMAGES]:
            from fewsight.inspection.inspector import describe_uncalibrated_classes  # Loaded only with inspection.

            warnings.append(GalleryWarning("more photos", labels, describe_uncalibrated_classes(labels)))
        return warnings + self._audit_cached(self._classifiers.version, self._pipeline.settings.unknown_threshold)

    def list_unknown_groups(self) -> list[Group]:
        return self._unknowns.groups()

    def count_unknown_groups(self) -> int:
        return len(self._unknowns.store.list_group_ids())

    def read_unknown_crop(self, group_id: int, index: int) -> bytes:
        jpegs = self._unknowns.store.read_crops(group_id)
        if index >= len(jpegs):
            raise NotFoundError(f"group {group_id} has no crop {index}")
        return jpegs[index]

    def enroll_unknown_group(self, group_id: int, label: str) -> list[str]:
        paths = self._unknowns.name(group_id, label)
        self._classifiers.reload_if_changed()
        return self._make_relative(paths)

    def dismiss_unknown_group(self, group_id: int) -> None:
        self._unknowns.dismiss(group_id)

    def _make_relative(self, paths: Iterable[str | Path]) -> list[str]:
        return [self._editor.get_relative_path(path) for path in paths]

    def _escape_path(self, removal: Removal) -> Removal:
        """Make its path valid Unicode."""
        return dataclasses.replace(removal, path=self._editor.get_relative_path(self._editor.root / removal.path))

    def _index_images(self, gallery_version: int) -> dict[str, str]:
        all_paths = [path for paths in self._classifiers.get_gallery().paths.values() for path in paths]
        return dict(zip(self._make_relative(all_paths), all_paths, strict=True))

    def _audit_gallery(self, gallery_version: int, unknown_threshold: float) -> list[GalleryWarning]:
        from fewsight.evaluation.gallery_audit import audit_gallery  # Slow to import.

        gallery = self._classifiers.get_gallery()
        if not gallery.labels:
            return []
        paths = {label: self._make_relative(paths) for label, paths in gallery.paths.items()}
        gallery, model_name = dataclasses.replace(gallery, paths=paths), str(self._pipeline.settings.model.name)
        return audit_gallery(gallery, self._classifiers.calibrator, unknown_threshold, model_name).warnings
