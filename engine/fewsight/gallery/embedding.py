"""Embed image files in parallel, through the embedding cache."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import cv2
import numpy as np

from fewsight.core.errors import BadFrame, FewsightError
from fewsight.core.geometry import Size
from fewsight.core.typing import Float32Array, UInt8Array, l2_normalize
from fewsight.gallery.embedding_cache import EmbeddingCache, compute_content_digest
from fewsight.imaging import reference_images
from fewsight.imaging._ops import THUMBNAIL_SIZE
from fewsight.imaging.decoding import decode_file
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.io import read_bytes
from fewsight.imaging.thumbnails import compute_thumbnail
from fewsight.inference.embedder import Embedder
from fewsight.utils.progress import track_progress
from fewsight.utils.system import count_usable_cores

_ROTATIONS = (cv2.ROTATE_90_COUNTERCLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_CLOCKWISE)
VIEW_COUNT = len(_ROTATIONS)

_MAX_IMAGES_PER_TASK = 8
_SEED_HEX_DIGITS = 8
_VIEWS_KEY, _THUMBNAIL_KEY = "-views-1", "-thumbnail-1"


class EmbeddedImage(NamedTuple):
    embeddings: Float32Array  # (row_count, embedding_dim)
    views: Float32Array  # (view_count, embedding_dim), of the rotated image.
    thumbnail: UInt8Array  # Of the first crop.


EmbeddingResults = dict[str, EmbeddedImage | BadFrame]  # By image path.


@dataclass(frozen=True)
class GalleryTransform:
    """Converts a gallery image to model inputs.

    Attributes:
        cache_suffix: Appended to the cache key. It must change whenever the crops do.
        create_crops: Returns RGB crops of the given size, shape (crop_count, height, width, 3). The first is the
            most like a camera's.
        averages_crops: Whether the crops' normalized embeddings are averaged into one.
        max_zoom: The image is decoded at no less than this multiple of the model's input size.
        has_views: Whether `VIEW_COUNT` rotated copies are embedded too.
    """

    cache_suffix: str
    create_crops: Callable[[DecodedImage, Size, np.random.Generator], UInt8Array]
    averages_crops: bool = False
    max_zoom: int = 1
    has_views: bool = True

    def reduce_to_first_crop(self) -> "GalleryTransform":
        """Return the transform for a model that is too slow to run more than once for each image."""
        return replace(
            self,
            create_crops=lambda image, size, rng: self.create_crops(image, size, rng)[:1],
            cache_suffix=self.cache_suffix and f"{self.cache_suffix}-first",
            has_views=False,
        )


IDENTITY_TRANSFORM = GalleryTransform("", lambda image, size, _: image.crop(size)[None])


def embed_image_files(
    embedder: Embedder, paths: Sequence[str], transform: GalleryTransform = IDENTITY_TRANSFORM
) -> EmbeddingResults:
    """Map each path to its embeddings, or to the error from reading it."""
    results: EmbeddingResults = {}
    with closing(EmbeddingCache(embedder.fingerprint, embedder.embedding_dim)) as cache:
        uncached_paths = []
        for path in dict.fromkeys(paths):
            try:
                cached = _read_cached_image(cache, cache.get_file_digest(path), transform)
            except BadFrame as error:
                results[path] = error
                continue
            if cached is None:
                uncached_paths.append(path)
            else:
                results[path] = cached
        if not uncached_paths:
            return results
        core_count = count_usable_cores()
        chunk_size = max(1, min(_MAX_IMAGES_PER_TASK, len(uncached_paths) // core_count))
        chunks = [uncached_paths[start : start + chunk_size] for start in range(0, len(uncached_paths), chunk_size)]
        with ThreadPoolExecutor(core_count) as executor:
            outputs = executor.map(lambda chunk: _embed_chunk(embedder, chunk, transform), chunks)
            for chunk_results, cache_entries in track_progress(outputs, "Embedding images", len(chunks)):
                results |= chunk_results
                cache.put(cache_entries)
    return results


def embed_reference_images(embedder: Embedder) -> Float32Array:
    """Return the embeddings of the synthetic reference images, shape (reference_count, embedding_dim)."""
    key = f"references-{reference_images.VERSION}"
    with closing(EmbeddingCache(embedder.fingerprint, embedder.embedding_dim)) as cache:
        embeddings = cache.get(key)
        if embeddings is None:
            embeddings = _embed_crops(embedder, reference_images.create_reference_images(embedder.input_size))
            cache.put([(key, embeddings)])
    return embeddings


def _read_cached_image(cache: EmbeddingCache, digest: str, transform: GalleryTransform) -> EmbeddedImage | None:
    key = digest + transform.cache_suffix
    embeddings, thumbnail = cache.get(key), cache.get_bytes(key + _THUMBNAIL_KEY)
    if embeddings is None or thumbnail is None:
        return None
    views = cache.get(key + _VIEWS_KEY) if transform.has_views else embeddings[:0]
    if views is None:
        return None
    return EmbeddedImage(embeddings, views, np.frombuffer(thumbnail, np.uint8).reshape(THUMBNAIL_SIZE, -1, 3))


def _embed_chunk(
    embedder: Embedder, paths: Sequence[str], transform: GalleryTransform
) -> tuple[EmbeddingResults, list[tuple[str, np.ndarray]]]:
    """Return the result for each path, and the new cache entries."""
    width, height = embedder.input_size
    results: EmbeddingResults = {}
    digests, batches = {}, []  # For each image, its crops and then its rotated crops.
    for path in paths:
        try:
            content = read_bytes(path)
            image = decode_file(content, (width * transform.max_zoom, height * transform.max_zoom))
        except BadFrame as error:
            results[path] = error
            continue
        digests[path] = compute_content_digest(content)  # The file may have changed since the cache lookup.
        rng = np.random.default_rng(int(digests[path][:_SEED_HEX_DIGITS], 16))
        crops = transform.create_crops(image, embedder.input_size, rng)
        batches += [crops, _rotate_crops(crops) if transform.has_views else crops[:0]]
    if not batches:
        return results, []
    outputs = np.split(_embed_crops(embedder, np.concatenate(batches)), list(accumulate(map(len, batches[:-1]))))
    cache_entries: list[tuple[str, np.ndarray]] = []
    for (path, digest), crops, embeddings, views in zip(
        digests.items(), batches[::2], outputs[::2], outputs[1::2], strict=True
    ):
        key, thumbnail = digest + transform.cache_suffix, compute_thumbnail(crops[0])
        if transform.averages_crops:
            embeddings = l2_normalize(embeddings).mean(axis=0, keepdims=True)
        if transform.has_views:
            views = l2_normalize(views).reshape(VIEW_COUNT, -1, views.shape[1]).mean(axis=1)
            cache_entries.append((key + _VIEWS_KEY, views))
        results[path] = EmbeddedImage(embeddings, views, thumbnail)
        cache_entries += [(key, embeddings), (key + _THUMBNAIL_KEY, thumbnail)]
    return results, cache_entries


def _rotate_crops(crops: UInt8Array) -> UInt8Array:
    """Return the first and the last crop in each of `_ROTATIONS`. Further crops would cost more than they add."""
    _, height, width, _ = crops.shape
    selected = crops[[0, -1]] if len(crops) > 1 else crops
    return np.stack([cv2.resize(cv2.rotate(crop, code), (width, height)) for code in _ROTATIONS for crop in selected])


def _embed_crops(embedder: Embedder, crops: UInt8Array) -> Float32Array:
    embeddings = embedder.embed(crops)
    if not np.isfinite(embeddings).all():
        raise FewsightError("the model returned NaN or infinity; check the file and its preprocessing")
    return embeddings
