"""The gallery's classes, images and trash. A change is in effect when its request is answered."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Form, Query, Response, UploadFile
from pydantic import Field

from fewsight.core.errors import BadFrame
from fewsight.core.events import ClassMetadata
from fewsight.gallery.editor import normalize_upload
from fewsight.imaging.encoding import encode_resized_jpeg
from fewsight.imaging.io import read_image
from fewsight.web.api.dependencies import JPEG_ROUTE, Context, assign_boxes, create_jpeg_response
from fewsight.web.api.schemas import GalleryClass, LabelUpdate, RemovalInfo, WarningInfo

router = APIRouter(tags=["gallery"])

_THUMBNAIL_QUALITY = 85


MetadataBody = Annotated[dict[str, Any], Body(examples=[{"sku": "00123", "price": 1.99}])]


class GalleryClassInfo(GalleryClass):
    metadata: dict[str, Any] = Field(default_factory=dict, description="Absent if the class has none.")


@router.get("/classes", name="classes", response_model_exclude_defaults=True)
def list_classes(context: Context) -> list[GalleryClassInfo]:
    gallery = context.service.gallery
    metadata = gallery.list_metadata()
    return [
        GalleryClassInfo(label=label, photos=paths, metadata=metadata.get(label, {}))
        for label, paths in gallery.list_classes().items()
    ]


@router.get("/classes/{label}/metadata")
def get_metadata(context: Context, label: str) -> ClassMetadata:
    """The content of the class's `metadata.toml`."""
    return context.service.gallery.read_metadata(label)


@router.put("/classes/{label}/metadata")
def replace_metadata(context: Context, label: str, values: MetadataBody) -> ClassMetadata:
    """Replace all of the class's metadata. `{}` removes it."""
    return context.service.gallery.set_metadata(label, values, merge=False)


@router.patch("/classes/{label}/metadata")
def update_metadata(context: Context, label: str, values: MetadataBody) -> ClassMetadata:
    """Set these keys, and keep the others. `null` removes a key."""
    return context.service.gallery.set_metadata(label, values, merge=True)


@router.post("/classes/{label}/photos", name="add_photos", status_code=201)
def add_images(
    context: Context,
    label: str,
    photos: list[UploadFile],
    box: Annotated[list[str] | None, Form(description="x0,y0,x1,y1: keep only this part. Repeatable.")] = None,
) -> GalleryClass:
    """Add images to a new or existing class. If one is invalid, none is added."""
    jpegs = []
    for upload, boxes in zip(photos, assign_boxes(box, len(photos)), strict=True):
        try:
            with context.decode_slots:
                content = upload.file.read()
                jpegs += [normalize_upload(content, b) for b in boxes] if boxes else [normalize_upload(content)]
        except BadFrame as error:
            raise BadFrame(f"{upload.filename}: {error}") from error
    return GalleryClass(label=label, photos=context.service.gallery.add_images(label, jpegs))


@router.patch("/classes/{label}", name="rename", status_code=204)
def rename_class(context: Context, label: str, update: LabelUpdate) -> None:
    context.service.rename_class(label, update.label)


@router.delete("/classes/{label}", name="remove", response_model=RemovalInfo)
def remove_class(
    context: Context,
    label: str,
    photo: Annotated[str | None, Query(description="Remove only this image.")] = None,
    permanent: Annotated[bool, Query(description="Bypass the trash. This works on a full disk.")] = False,
) -> Any:
    """Move a class or one of its images to the trash. A permanent deletion has status 204."""
    if permanent:
        context.service.gallery.delete_permanently(label, photo)
        return Response(status_code=204)
    return context.service.gallery.move_to_trash(label, photo)


@router.get("/removals", name="removals", response_model=list[RemovalInfo])
def list_removals(context: Context) -> Any:
    """The trash, newest first."""
    return context.service.gallery.list_removals()


@router.post("/removals/{id}/undo", name="undo", status_code=204)
def undo_removal(context: Context, id: str) -> None:
    context.service.gallery.undo_removal(id)


@router.delete("/removals/{id}", status_code=204)
def purge_removal(context: Context, id: str) -> None:
    """Delete an entry of the trash permanently."""
    context.service.gallery.purge_removal(id)


@router.get("/photo", name="photo", **JPEG_ROUTE)
def get_image(context: Context, path: str, side: Annotated[int, Query(ge=16, le=1920)] = 256) -> Response:
    """A gallery image, upright and downscaled."""
    file_path = context.service.gallery.resolve_image(path)
    with context.decode_slots:
        return create_jpeg_response(encode_resized_jpeg(read_image(file_path, (side, side)), side, _THUMBNAIL_QUALITY))


@router.get("/warnings", name="warnings")
def list_warnings(context: Context) -> list[WarningInfo]:
    """The warnings of `fewsight eval gallery`, and any image that cannot be read."""
    with context.decode_slots:
        warnings = context.service.gallery.list_warnings()
    return [WarningInfo(**warning.serialize()) for warning in warnings]
