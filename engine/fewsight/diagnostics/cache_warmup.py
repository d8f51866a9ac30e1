"""Fill every cache that the daemon reads, so that it starts quickly and without a network."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator

from fewsight.config.settings import Settings
from fewsight.gallery.augmentation import GALLERY_TRANSFORMS
from fewsight.gallery.loader import embed_gallery
from fewsight.gallery.scanner import list_classes
from fewsight.inference.embedder import Embedder
from fewsight.pipeline.pipeline import Pipeline
from fewsight.utils.cache_paths import get_cache_directory

log = logging.getLogger(__name__)


def warm_caches(settings: Settings) -> None:
    paths_by_label = list_classes(settings.gallery, may_be_empty=True)
    with _log_duration("downloading and building the model"):
        embedder = Embedder(settings.model)  # It also builds any TensorRT engines.
    if image_count := sum(map(len, paths_by_label.values())):
        # Every crop mode, because any camera may send boxes, and the console can change a camera's detector.
        for crop_mode, transform in GALLERY_TRANSFORMS.items():
            with _log_duration(f"embedding {image_count} images for the crop mode {crop_mode}"):
                embed_gallery(paths_by_label, embedder, transform)
    with _log_duration("compiling the kernels, and loading any detectors"):
        Pipeline(dataclasses.replace(settings, state=None), allow_empty_gallery=True)
    log.info("prepared for %s, in %s", embedder.backend.name, get_cache_directory("models").parent)


@contextlib.contextmanager
def _log_duration(description: str) -> Iterator[None]:
    log.info("%s", description)
    start_time = time.monotonic()
    yield
    log.info("  took %.1f s", time.monotonic() - start_time)
