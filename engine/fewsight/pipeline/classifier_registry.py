"""The classifiers of a gallery directory, one for each crop mode."""

import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fewsight.classification.calibrator import CalibratorWeights
from fewsight.classification.classifier import OpenSetClassifier
from fewsight.core.detections import CropMode
from fewsight.core.errors import FewsightError
from fewsight.gallery.augmentation import GALLERY_TRANSFORMS
from fewsight.gallery.loader import Gallery, embed_gallery
from fewsight.gallery.metadata import GalleryMetadata, load_metadata
from fewsight.gallery.scanner import list_classes
from fewsight.imaging.file_discovery import walk_files
from fewsight.inference.embedder import Embedder
from fewsight.utils.system import release_freed_memory

if TYPE_CHECKING:
    from fewsight.inspection.class_model import ClassModel
    from fewsight.inspection.inspector import Inspector

ClassModels = Mapping[str, "ClassModel"]  # By label.


class _Entry(NamedTuple):
    gallery: Gallery
    classifier: OpenSetClassifier
    fused_classifier: OpenSetClassifier | None
    class_models: ClassModels


class ClassifierRegistry:
    """Thread-safe. A crop mode that `load_gallery` did not get is loaded on first use.

    Attributes:
        version: Counts the loads.
        metadata: That of the classes.
        load_error: Why the directory's latest state is not in effect, or None.
    """

    def __init__(self, directory: Path, embedder: Embedder, calibrator: CalibratorWeights, allow_empty: bool) -> None:
        self._directory, self._embedder, self.allow_empty = directory.expanduser(), embedder, allow_empty
        self.calibrator, self.version = calibrator, 0
        self.metadata = GalleryMetadata()
        self.load_error: str | None = None
        self._inspector: Inspector | None = None
        self._lock = threading.Lock()
        self._entries: dict[CropMode, _Entry] = {}
        self._directory_hash: int | None = None
        self._device_id: int | None = None

    def is_loaded(self, crop_mode: CropMode) -> bool:
        return crop_mode in self._entries

    def get_classifier(self, crop_mode: CropMode) -> OpenSetClassifier:
        return self._get_entry(crop_mode).classifier

    def get_fused_classifier(self, crop_mode: CropMode) -> OpenSetClassifier:
        """Return the classifier of the embedder's and the refiner's concatenated embeddings."""
        classifier = self._get_entry(crop_mode).fused_classifier
        assert classifier, "the model has no refiner"
        return classifier

    def get_class_models(self, crop_mode: CropMode | None = None) -> ClassModels:
        """Without `crop_mode`, return those of the default detector. The result is empty without inspection."""
        return self._get_entry(crop_mode or next(iter(self._entries))).class_models

    def enable_inspection(self, inspector: "Inspector", class_models: Mapping[CropMode, ClassModels] | None) -> None:
        """Fit class models now, unless `class_models` has them, and with every later load."""
        with self._lock:
            entries = {}
            for mode, entry in self._entries.items():
                models = class_models[mode] if class_models else inspector.load_class_models(entry.gallery.paths, mode)
                entries[mode] = entry._replace(class_models=models)
            self._entries, self._inspector = entries, inspector

    def get_gallery(self, crop_mode: CropMode | None = None) -> Gallery:
        """Without `crop_mode`, return that of the default detector."""
        return (self._get_entry(crop_mode) if crop_mode else next(iter(self._entries.values()))).gallery

    def set_galleries(self, galleries: Mapping[CropMode, Gallery]) -> None:
        self._entries = {crop_mode: self._create_entry(gallery, crop_mode) for crop_mode, gallery in galleries.items()}

    def load_gallery(self, crop_modes: Iterable[CropMode]) -> None:
        directory_hash = self._hash_directory()  # First, so that a change during the load is detected later.
        paths = list_classes(self._directory, may_be_empty=self.allow_empty)
        device_id = self._directory.stat().st_dev
        if self.version and not paths and device_id != self._device_id:
            raise FewsightError(f"{self._directory} is no longer mounted")
        previous = {crop_mode: entry.gallery for crop_mode, entry in self._entries.items()}
        self.set_galleries({mode: self._embed_gallery(paths, mode, previous.get(mode)) for mode in crop_modes})
        self.metadata = load_metadata(self._directory, self.metadata)
        self._directory_hash, self._device_id = directory_hash, device_id
        self.version += 1

    def reload_if_changed(self) -> bool:
        """Return whether the directory had changed. If the load fails, the classifiers stay as they were."""
        if self._hash_directory() == self._directory_hash and not self.load_error:
            return False
        with self._lock:
            try:
                self.load_gallery(self._entries)
            except (FewsightError, OSError) as error:
                self.load_error = str(error)
                raise
            self.load_error = None
        release_freed_memory()
        return True

    def _get_entry(self, crop_mode: CropMode) -> _Entry:
        if crop_mode not in self._entries:
            with self._lock:
                if crop_mode not in self._entries:
                    default = self.get_gallery()
                    entry = self._create_entry(self._embed_gallery(default.paths, crop_mode, default), crop_mode)
                    self._entries = {**self._entries, crop_mode: entry}
        return self._entries[crop_mode]

    def _embed_gallery(self, paths: dict[str, list[str]], crop_mode: CropMode, previous: Gallery | None) -> Gallery:
        return embed_gallery(paths, self._embedder, GALLERY_TRANSFORMS[crop_mode], previous)

    def _create_entry(self, gallery: Gallery, crop_mode: CropMode) -> _Entry:
        fused_classifier = gallery.fuse().create_classifier(self.calibrator) if self._embedder.refiner else None
        class_models = self._inspector.load_class_models(gallery.paths, crop_mode) if self._inspector else {}
        return _Entry(gallery, gallery.create_classifier(self.calibrator), fused_classifier, class_models)

    def _hash_directory(self) -> int | None:
        try:
            return hash(tuple(map(_get_file_signature, walk_files(self._directory))))
        except OSError:
            return None  # The load reports the error.


def _get_file_signature(path: str) -> tuple[object, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return (path,)  # A broken link must not hide other changes.
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
