"""A detection dataset: loading and validation, the train/test split, and K-shot sampling."""

import difflib
import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from fewsight.core.errors import BadFrame, FewsightError
from fewsight.core.geometry import Box, Size
from fewsight.core.typing import Float32Array
from fewsight.datasets.archives import FileReader, open_files
from fewsight.imaging.decoding import decode_file
from fewsight.imaging.image import DecodedImage
from fewsight.inference.embedder import Embedder
from fewsight.utils.progress import track_progress
from fewsight.utils.system import count_usable_cores
from fewsight_export.detection.annotations import BoxAnnotation, ImageAnnotation, normalize_name, read_annotations

TEST_SPLIT_INTERVAL = 5  # Every fifth image of a class is a test image.
_DIGEST_LENGTH = 16  # Hex digits. Base detector files store these digests.
_MAX_LISTED_CLASSES = 30

log = logging.getLogger("fewsight.training")


@dataclass(frozen=True)
class AnnotatedImage:
    """An image, decoded on demand, and its ground-truth boxes."""

    digest: str  # Of the file's content, so it is stable when the file is renamed.
    read_bytes: FileReader
    size: Size
    objects: tuple[BoxAnnotation, ...]

    @property
    def class_names(self) -> set[str]:
        """The classes of all boxes, including ignored ones."""
        return {annotation.class_name for annotation in self.objects}

    def decode(self, min_size: Size | None = None) -> DecodedImage:
        """Decode the image; with `min_size`, the decoder may downscale it to no less than that."""
        return decode_file(self.read_bytes(), min_size)

    def embed_boxes(self, embedder: Embedder, boxes: Sequence[Box]) -> Float32Array:
        """Return the embedding of each box's crop, shape (len(boxes), embedding_dim)."""
        if not boxes:
            return np.empty((0, embedder.embedding_dim), np.float32)
        decoded = decode_file(self.read_bytes(), embedder.input_size, boxes)
        return embedder.embed(np.stack([decoded.crop(embedder.input_size, decoded.clip(box)) for box in boxes]))


@contextmanager
def open_dataset(source: str | Path, canonical_names: Iterable[str] = ()) -> Iterator[list[AnnotatedImage]]:
    """Open a directory, zip file or COCO file, and yield its valid images sorted by digest.

    Class names that differ only in case are merged, with the spelling in `canonical_names` or else the first one read.
    """
    source, annotation_file = Path(source).expanduser().absolute(), None
    if source.suffix.lower() == ".json" and source.is_file():
        root = source.parent.parent if source.parent.name.lower() == "annotations" else source.parent
        source, annotation_file = root, source.relative_to(root).as_posix()
    with open_files(source) as files:
        annotations = read_annotations(files, annotation_file)
        _merge_class_spellings(annotations.values(), canonical_names)
        with ThreadPoolExecutor(count_usable_cores()) as executor:
            loaded = executor.map(lambda path: _load_image(path, files[path], annotations[path]), annotations)
            images = [image for image in track_progress(loaded, "Reading images", len(annotations)) if image]
        if not list_classes(images):
            raise FewsightError("none of the annotated images has a usable box")
        yield sorted(images, key=lambda image: image.digest)


def _merge_class_spellings(annotations: Iterable[ImageAnnotation], canonical_names: Iterable[str]) -> None:
    """Rewrite the class names of `annotations` in place, to one spelling per normalized name."""
    spellings = {normalize_name(name): name for name in canonical_names}
    for image_annotation in annotations:
        for index, annotation in enumerate(image_annotation.objects):
            class_name = spellings.setdefault(normalize_name(annotation.class_name), annotation.class_name)
            image_annotation.objects[index] = annotation._replace(class_name=class_name)


def _load_image(
    path: PurePosixPath, read_bytes: FileReader, image_annotation: ImageAnnotation
) -> AnnotatedImage | None:
    """Validate an image against its annotation and clip its boxes; log a warning and return None if it is invalid."""
    annotation_path, _, declared_size, objects = image_annotation
    try:
        content = read_bytes()
        decoded = decode_file(content, (1, 1))
        size = decoded.width, decoded.height
        if all(declared_size) and declared_size != size:
            raise BadFrame(
                f"its size is {size[0]}x{size[1]} after EXIF rotation, "
                f"but {annotation_path} declares {declared_size[0]:g}x{declared_size[1]:g}"
            )
        if objects and all(max(annotation.box) <= 1 for annotation in objects):
            raise BadFrame(f"{annotation_path} has normalized box coordinates; they must be in pixels")
    except BadFrame as error:
        log.warning("skipped %s: %s", path, error)
        return None
    clipped_objects = []
    for annotation in objects:
        try:
            clipped_objects.append(annotation._replace(box=decoded.clip(annotation.box)))
        except BadFrame as error:
            log.warning("skipped a box in %s: %s", annotation_path, error)
    digest = hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]
    return AnnotatedImage(digest, read_bytes, size, tuple(clipped_objects))


def count_boxes(images: Iterable[AnnotatedImage]) -> Counter[str]:
    """Count the boxes of each class, excluding ignored ones."""
    return Counter(
        annotation.class_name for image in images for annotation in image.objects if not annotation.is_ignored
    )


def list_classes(images: Iterable[AnnotatedImage]) -> list[str]:
    """Return the sorted names of the classes with at least one box that is not ignored."""
    return sorted(count_boxes(images))


def resolve_class_names(requested_names: Iterable[str], class_names: Sequence[str], option: str) -> list[str]:
    """Return `requested_names` as `class_names` spells them, without duplicates. Errors cite the CLI flag `option`."""
    spellings = {normalize_name(name): name for name in class_names}
    resolved_names = []
    for name in requested_names:
        key = normalize_name(name)
        if key not in spellings:
            if close_matches := difflib.get_close_matches(key, spellings, n=1):
                hint = f"did you mean {spellings[close_matches[0]]}?"
            else:
                hint = f"choose from: {', '.join(class_names[:_MAX_LISTED_CLASSES])}"
            raise FewsightError(f"invalid class {name!r} for {option}; {hint}")
        resolved_names.append(spellings[key])
    return list(dict.fromkeys(resolved_names))


def split_dataset(images: Sequence[AnnotatedImage]) -> tuple[list[AnnotatedImage], list[AnnotatedImage]]:
    """Return a deterministic (train, test) split, stratified by each image's rarest class."""
    image_counts = Counter(name for image in images for name in image.class_names)
    stratum_counts: Counter[str] = Counter()
    test_digests = set()
    for image in images:
        rarest_class = min(sorted(image.class_names), key=image_counts.__getitem__, default="")
        stratum_counts[rarest_class] += 1
        if stratum_counts[rarest_class] % TEST_SPLIT_INTERVAL == 0:
            test_digests.add(image.digest)
    return (
        [image for image in images if image.digest not in test_digests],
        [image for image in images if image.digest in test_digests],
    )


def sample_shots(
    images: Sequence[AnnotatedImage], class_names: Sequence[str], shot_count: int, seed: int
) -> list[AnnotatedImage]:
    """Sample up to `shot_count` boxes per class, from as many different images as possible.

    Returns the images with a sampled box. Their other boxes are marked as ignored, so they never become background.
    """
    rng = np.random.default_rng(seed)
    candidates: dict[str, list[tuple[float, int, int]]] = {name: [] for name in class_names}
    for image_index, image in enumerate(images):
        box_counts: Counter[str] = Counter()
        for box_index in rng.permutation(len(image.objects)).tolist():
            class_name, _, is_ignored = image.objects[box_index]
            if class_name in candidates and not is_ignored:
                # The first box of every image sorts before the second box of any image.
                sort_key = box_counts[class_name] + rng.random()
                candidates[class_name].append((sort_key, image_index, box_index))
                box_counts[class_name] += 1
    if missing_classes := [name for name in candidates if not candidates[name]]:
        raise FewsightError(f"every base and novel class needs a box; found none for: {', '.join(missing_classes)}")
    sampled = {
        (image_index, box_index)
        for class_candidates in candidates.values()
        for _, image_index, box_index in sorted(class_candidates)[:shot_count]
    }

    def ignore_unsampled_boxes(image_index: int) -> AnnotatedImage:
        objects = tuple(
            annotation._replace(is_ignored=(image_index, box_index) not in sampled)
            for box_index, annotation in enumerate(images[image_index].objects)
        )
        return replace(images[image_index], objects=objects)

    return [ignore_unsampled_boxes(index) for index in sorted({image_index for image_index, _ in sampled})]
