"""Parse Pascal VOC XML and COCO JSON annotations, and match each to its image file."""

import json
import logging
import math
import unicodedata
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

from fewsight.core.errors import FewsightError
from fewsight.core.geometry import Box
from fewsight.datasets.archives import FileReaders, count_common_parts
from fewsight.imaging.file_discovery import is_image_file

# Zip files from macOS and Windows may not declare the encoding of their file names.
_ZIP_ENCODING_HINT = (
    " (a zip file can corrupt non-ASCII names; if the dataset is one, extract it and pass the directory)"
)

log = logging.getLogger("fewsight.training")


class BoxAnnotation(NamedTuple):
    """One ground-truth box, as (x0, y0, x1, y1) in image pixels."""

    class_name: str
    box: Box
    is_ignored: bool  # VOC `difficult` or COCO `iscrowd`: neither a positive sample nor background.


class ImageAnnotation(NamedTuple):
    """The annotation of one image, as its VOC or COCO file declares it."""

    annotation_path: PurePosixPath
    candidate_file_names: list[str]  # Of the image, in order of priority.
    declared_size: tuple[float, ...]  # (width, height); 0 where the file omits a value.
    objects: list[BoxAnnotation]


def read_annotations(files: FileReaders, annotation_file: str | None = None) -> dict[PurePosixPath, ImageAnnotation]:
    """Map the path of each annotated image in `files` to its annotation.

    If `annotation_file` is set, all other annotation files are skipped.
    """
    image_paths_by_stem: dict[str, list[PurePosixPath]] = {}
    for path in filter(is_image_file, files):
        image_paths_by_stem.setdefault(normalize_name(path.stem), []).append(path)
    annotations: dict[PurePosixPath, ImageAnnotation] = {}
    missing_image_example = None
    for path, read_bytes in files.items():
        parse = {".xml": _parse_voc, ".json": _parse_coco}.get(path.suffix.lower())
        if parse is None or annotation_file not in (None, str(path)):
            continue
        try:
            file_annotations = list(parse(path, read_bytes()))
        except KeyError as error:
            raise FewsightError(f"cannot parse {path}: missing key {error}") from error
        except (ElementTree.ParseError, LookupError, TypeError, ValueError) as error:
            raise FewsightError(f"cannot parse {path}: {error}") from error
        for annotation in file_annotations:
            image_path = _find_image_path(annotation, image_paths_by_stem)
            if image_path is None:
                file_name = annotation.candidate_file_names[-1]
                hint = "" if file_name.isascii() else _ZIP_ENCODING_HINT
                missing_image_example = f"{path} refers to {file_name!r}{hint}"
                log.warning("skipped %s in %s: image not found%s", file_name, path, hint)
            elif annotations.setdefault(image_path, annotation) is not annotation:
                raise FewsightError(
                    f"{annotations[image_path].annotation_path} and {path} both annotate {image_path}; "
                    "remove one, or pass the COCO file itself"
                )
    if missing_image_example and not annotations:
        raise FewsightError(f"none of the annotated images exists; for example, {missing_image_example}")
    if not any(annotation.objects for annotation in annotations.values()):
        raise FewsightError("found no boxes; expected images with Pascal VOC .xml files or a COCO .json file")
    return annotations


def normalize_name(name: str) -> str:
    """Return a comparison key that ignores case, whitespace runs and Unicode normal form (macOS uses NFD)."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def _parse_voc(path: PurePosixPath, content: bytes) -> Iterator[ImageAnnotation]:
    root = ElementTree.fromstring(content.lstrip())
    if root.tag != "annotation":
        return
    objects = []
    for element in root.findall("object"):
        xyxy = [element.findtext(f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")]
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        objects.append(_parse_object(element.findtext("name", ""), xyxy, is_difficult))
    size = tuple(float(root.findtext(f"size/{key}", "").strip() or 0) for key in ("width", "height"))
    # The XML file's stem has priority, because `filename` goes stale when files are renamed.
    yield ImageAnnotation(path, [path.name, root.findtext("filename", "").strip() or path.name], size, objects)


def _parse_coco(path: PurePosixPath, content: bytes) -> Iterator[ImageAnnotation]:
    document = json.loads(content)
    if not isinstance(document, dict) or not {"images", "categories"} <= document.keys():
        return
    class_names = {str(category["id"]): category["name"] for category in document["categories"]}
    objects: dict[str, list[BoxAnnotation]] = {str(image["id"]): [] for image in document["images"]}
    for record in document["annotations"]:
        image_id, category_id = str(record["image_id"]), str(record["category_id"])
        if image_id not in objects or category_id not in class_names:
            raise ValueError(f"a box has image_id {image_id} and category_id {category_id}, and one is not defined")
        try:
            x, y, width, height = map(float, record["bbox"])
        except (TypeError, ValueError):
            raise ValueError(
                f"a bbox of image_id {image_id} is {record['bbox']}; expected [x, y, width, height]"
            ) from None
        is_crowd = record.get("iscrowd") in (1, "1")
        objects[image_id].append(_parse_object(class_names[category_id], [x, y, x + width, y + height], is_crowd))
    for image in document["images"]:
        size = tuple(float(image.get(key) or 0) for key in ("width", "height"))
        yield ImageAnnotation(path, [str(image["file_name"]).strip()], size, objects[str(image["id"])])


def _parse_object(raw_name: object, xyxy: list[Any], is_ignored: bool) -> BoxAnnotation:
    class_name = "" if raw_name is None else " ".join(str(raw_name).split())
    is_valid_name = class_name and all(unicodedata.category(character) != "Cc" for character in class_name)
    if not is_valid_name or None in xyxy or not all(math.isfinite(float(value)) for value in xyxy):
        raise ValueError(
            f"each object needs a printable class name and four finite coordinates, got {raw_name!r} and {xyxy}"
        )
    # Annotation tools may store the two corners in either order.
    (x0, x1), (y0, y1) = (sorted(map(float, xyxy[axis::2])) for axis in (0, 1))
    return BoxAnnotation(class_name, (x0, y0, x1, y1), is_ignored)


def _find_image_path(
    annotation: ImageAnnotation, image_paths_by_stem: dict[str, list[PurePosixPath]]
) -> PurePosixPath | None:
    """Return the best-ranked image whose stem matches the annotation, or None."""
    for file_name in annotation.candidate_file_names:
        declared_path = PurePosixPath(file_name.replace("\\", "/"))
        ranks = {
            image_path: _rank_image_path(image_path, declared_path, annotation.annotation_path)
            for image_path in image_paths_by_stem.get(normalize_name(declared_path.stem), [])
        }
        best_rank = max(ranks.values(), default=None)
        matches = [image_path for image_path, rank in ranks.items() if rank == best_rank]
        if len(matches) > 1:
            raise FewsightError(f"{annotation.annotation_path} matches both {matches[0]} and {matches[1]}; rename one")
        if matches:
            return matches[0]
    return None


def _rank_image_path(
    image_path: PurePosixPath, declared_path: PurePosixPath, annotation_path: PurePosixPath
) -> tuple[int, ...]:
    """Return a sort key that prefers the declared path, then the directory nearest to the annotation file."""
    reversed_parts = ([normalize_name(part) for part in reversed(path.parts)] for path in (image_path, declared_path))
    return (
        count_common_parts(*reversed_parts),
        image_path.name == declared_path.name,
        count_common_parts(image_path.parent.parts, annotation_path.parent.parts),
        image_path.parent.name == "JPEGImages",  # VOC segmentation masks have the same stems as the images.
    )
