"""Extract patch features from crops, and fit each class's model to its gallery images."""

import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import numpy as np

from fewsight.core.anomaly import MIN_CALIBRATION_IMAGES, Inspection
from fewsight.core.detections import CropMode
from fewsight.core.errors import BadFrame
from fewsight.core.prediction import RESERVED_LABELS
from fewsight.core.typing import Float32Array, UInt8Array
from fewsight.gallery.embedding_cache import EmbeddingCache, compute_content_digest
from fewsight.imaging.decoding import decode_file
from fewsight.imaging.io import read_bytes
from fewsight.inference.backends import create_backend
from fewsight.inference.backends.base import ImageBatch
from fewsight.inference.embedder import Embedder
from fewsight.inference.metadata import ModelMetadata
from fewsight.inference.model_store import get_or_build_model
from fewsight.inference.runtime import read_model_metadata
from fewsight.inspection.class_model import ClassModel
from fewsight.inspection.patch_bank import LevelSamples
from fewsight.inspection.views import HELD_OUT_VIEW_COUNT, Views, create_views
from fewsight.utils.progress import track_progress

if TYPE_CHECKING:
    import onnx

MAX_IMAGES_PER_CLASS = 48
_OUTPUT_NAMES = ("fine", "coarse")
_MODEL_BUILD_VERSION = 1  # Increment it when the same embedding model gives another patch model.
_FIT_VERSION = 1  # Increment it when the same images give another class model.
_MAX_VIEWS_PER_IMAGE, _MAX_VIEWS_PER_CLASS, _MAX_HELD_OUT_VIEWS = 12, 192, 96
_AUGMENTED_PATCH_FRACTION = 1 / 8  # All patches of an unchanged view are candidates for the bank.
_MAX_ZOOM = 3  # A gallery image is decoded at this multiple of the input size, because its object may be small.
_MAX_FIT_THREADS = 4  # Each needs about 150 MB.

log = logging.getLogger(__name__)


class Inspector:
    """The patch model of an embedding model, on the same device. Thread-safe.

    Attributes:
        backend: Runs the patch model.
        input_size: (width, height) of a crop.

    Raises:
        FewsightError: The model has no feature map.
    """

    def __init__(self, embedder: Embedder, *, threads: int = 1, low_latency: bool = False) -> None:
        def build_model() -> "onnx.ModelProto":
            from fewsight.inspection.patch_model import build_patch_model  # A start from the cache needs no onnx_ir.

            return build_patch_model(embedder.path, ModelMetadata(*embedder.input_size, embedder.origin), _OUTPUT_NAMES)

        path, self._fingerprint = get_or_build_model(
            "patches", f"{_MODEL_BUILD_VERSION} {embedder.fingerprint}", build_model
        )
        device = "auto" if embedder.backend.is_accelerated else "cpu"
        self.backend = create_backend(path, _OUTPUT_NAMES, device=device, threads=threads, low_latency=low_latency)
        metadata = ModelMetadata.from_metadata(read_model_metadata(path))
        assert metadata
        self.input_size = (metadata.width, metadata.height)

    def inspect_batch(
        self, crops: ImageBatch, class_models: Sequence[ClassModel], *, is_idle: bool = False
    ) -> list[Inspection]:
        """Compare each of 1 to `backend.max_batch_size` RGB crops with its class.

        Raises:
            BadFrame: The model returned NaN or infinity.
        """
        levels = self.extract_features(crops, is_idle=is_idle)
        return [model.inspect([maps[row] for maps in levels]) for row, model in enumerate(class_models)]

    def extract_features(self, crops: ImageBatch, *, is_idle: bool = False) -> list[Float32Array]:
        """Return the maps of each level for one batch of crops, shape (n, rows, columns, channels)."""
        outputs = self.backend.run(crops, is_idle=is_idle)
        if not all(np.isfinite(maps).all() for maps in outputs.values()):
            raise BadFrame("the patch model returned NaN or infinity")
        return [outputs[name] for name in _OUTPUT_NAMES]

    def load_class_models(
        self, paths_by_label: Mapping[str, Sequence[str]], crop_mode: CropMode
    ) -> dict[str, ClassModel]:
        """Return the model of each class that has a readable image. Only changed classes are fitted again."""
        labels = [label for label in paths_by_label if label not in RESERVED_LABELS]
        with ThreadPoolExecutor(min(self.backend.concurrency, _MAX_FIT_THREADS)) as executor:
            results = executor.map(lambda label: self._load_class_model(paths_by_label[label], crop_mode), labels)
            models = zip(labels, track_progress(results, "Building patch banks", len(labels)), strict=True)
            class_models = {label: model for label, model in models if model}
        if small := [label for label, model in class_models.items() if model.image_count < MIN_CALIBRATION_IMAGES]:
            log.warning("%s", describe_uncalibrated_classes(small))
        return class_models

    def fit_class_model(self, paths: Sequence[str], crop_mode: CropMode) -> ClassModel | None:
        """Fit a model to up to `MAX_IMAGES_PER_CLASS` images, without the cache. Returns None if none is readable."""
        view_count = min(_MAX_VIEWS_PER_CLASS // len(paths), _MAX_VIEWS_PER_IMAGE)
        held_out_count = min(_MAX_HELD_OUT_VIEWS // len(paths), HELD_OUT_VIEW_COUNT)
        rng = np.random.default_rng(0)
        samples_by_image, is_composite = [], []
        for path in paths:
            with suppress(BadFrame):  # The gallery's loader reports the file.
                image = decode_file(read_bytes(path), (self.input_size[0] * _MAX_ZOOM, self.input_size[1] * _MAX_ZOOM))
                views = create_views(image, crop_mode, self.input_size, view_count, rng)
                maps_by_level = self._extract_all(views.crops)
                samples_by_image.append([_sample_views(maps, views, held_out_count, rng) for maps in maps_by_level])
                is_composite.append(views.is_composite[:held_out_count])
        if not samples_by_image:
            return None
        levels = [_group_samples(level) for level in zip(*samples_by_image, strict=True)]
        return ClassModel.fit(levels, np.array(is_composite), rng)

    def _load_class_model(self, paths: Sequence[str], crop_mode: CropMode) -> ClassModel | None:
        """The cache has one entry for each directory and crop mode, so that changes do not make it grow."""
        with closing(EmbeddingCache(self._fingerprint, embedding_dim=0)) as cache:
            paths_by_digest = _select_images(paths, cache)
            if not paths_by_digest:
                return None
            key = compute_content_digest(os.fsencode(f"{os.path.abspath(os.path.dirname(paths[0]))} {crop_mode}"))
            header = compute_content_digest(f"{_FIT_VERSION} {list(paths_by_digest)}".encode()).encode()
            if (content := cache.get_bytes(key)) and content.startswith(header):
                return ClassModel.deserialize(content.removeprefix(header))
            if model := self.fit_class_model(list(paths_by_digest.values()), crop_mode):
                cache.put([(key, np.frombuffer(header + model.serialize(), np.uint8))])
            return model

    def _extract_all(self, crops: UInt8Array) -> list[Float32Array]:
        size = self.backend.max_batch_size
        batches = [self.extract_features(crops[start : start + size]) for start in range(0, len(crops), size)]
        return [np.concatenate(level) for level in zip(*batches, strict=True)]


def describe_uncalibrated_classes(labels: Sequence[str]) -> str:
    return (
        f"inspection needs {MIN_CALIBRATION_IMAGES} different images of a class to set its threshold, and works best "
        f"with 8 or more. Damage is not flagged for: {', '.join(labels)}"
    )


def _select_images(paths: Sequence[str], cache: EmbeddingCache) -> dict[str, str]:
    """Return the newest distinct images by digest, in an order that does not depend on their names."""
    entries = []
    for path in paths:
        with suppress(BadFrame, OSError):
            entries.append((os.stat(path).st_mtime_ns, cache.get_file_digest(path), path))
    newest_first = {digest: path for _, digest, path in sorted(entries, reverse=True)}
    return dict(sorted(list(newest_first.items())[:MAX_IMAGES_PER_CLASS]))


def _sample_views(maps: Float32Array, views: Views, held_out_count: int, rng: np.random.Generator) -> LevelSamples:
    """Reduce the maps of one image's views, shape (view_count, rows, columns, channels). Each view is a group."""
    is_kept = rng.random(maps.shape[:-1]) < _AUGMENTED_PATCH_FRACTION
    is_kept[views.is_unchanged] = True
    return LevelSamples(maps[is_kept], np.nonzero(is_kept)[0], maps[:held_out_count, None].copy())


def _group_samples(samples_by_image: Sequence[LevelSamples]) -> LevelSamples:
    """Make each image a group. A lone image keeps its views as groups."""
    if len(samples_by_image) == 1:
        return samples_by_image[0]
    patches, _, held_out_maps = zip(*samples_by_image, strict=True)
    groups = np.repeat(np.arange(len(patches)), list(map(len, patches)))
    return LevelSamples(np.concatenate(patches), groups, np.stack(held_out_maps)[:, :, 0])
