"""The status, settings and previews of cameras."""

import base64
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from fewsight.core.errors import NotFoundError
from fewsight.core.geometry import Box, expand_to_square
from fewsight.imaging.encoding import encode_resized_jpeg
from fewsight.server.commands import Name
from fewsight.server.preview_cache import FramePreview
from fewsight.web.api.dependencies import JPEG_ROUTE, Context, create_jpeg_response
from fewsight.web.api.schemas import CameraUpdate, MissCostUpdate, PreviewResponse, StatusResponse

router = APIRouter(tags=["cameras"])

_PREVIEW_QUALITY, _FULL_SIZE_QUALITY = 75, 95


@router.get("/status", name="status", response_model=StatusResponse)
def get_status(context: Context) -> Any:
    return context.service.describe_status()


@router.patch("/cameras", name="change_camera", status_code=204)
def update_camera(context: Context, camera: Name, update: CameraUpdate) -> None:
    """Change a camera, or all cameras of a station. It applies from the next frame, and persists across restarts."""
    context.service.update_camera(camera, update.model_dump(exclude_unset=True))


@router.put("/dial", name="turn_dial", status_code=204)
def set_miss_cost(context: Context, update: MissCostUpdate) -> None:
    """Trade false unknowns against missed unknown objects."""
    context.service.set_miss_cost(update.miss_cost)


@router.get("/views", name="views", response_model=list[PreviewResponse])
def list_previews(
    context: Context,
    camera: Annotated[list[str], Query(max_length=32)],
    side: Annotated[int, Query(ge=16, le=1920, description="The longer side of each image.")] = 480,
    have: Annotated[tuple[int, ...], Query(description="Ids of previews to omit.")] = (),
) -> Any:
    """The last frame of each camera, with its objects."""
    previews = map(context.service.previews.serve_latest_frame, camera)
    with context.decode_slots:
        return [_encode_preview(preview, side) for preview in previews if preview and preview.id not in have]


@router.get("/frames/{id}", name="frame", **JPEG_ROUTE)
def get_frame(context: Context, id: int) -> Response:
    """A recently served preview, at full size."""
    preview = context.service.previews.get_served_frame(id)
    if preview is None:
        raise NotFoundError("that frame is no longer cached")
    with context.decode_slots:
        image = preview.frame.decode(None, None)
        return create_jpeg_response(encode_resized_jpeg(image, max(image.width, image.height), _FULL_SIZE_QUALITY))


def _encode_preview(preview: FramePreview, max_size: int) -> dict[str, Any]:
    shorter_side = max_size * 9 // 16
    image = preview.frame.decode((shorter_side, shorter_side), None)

    def get_enrollment_box(box: Box) -> Box:
        return image.clip(expand_to_square(box)) if preview.crop_mode == "square" else box

    return {
        "camera": preview.frame.camera,
        "id": preview.id,
        "width": image.width,
        "height": image.height,
        "objects": [{**message, "crop": get_enrollment_box(message["box"])} for message in preview.objects],
        "jpeg": base64.b64encode(encode_resized_jpeg(image, max_size, _PREVIEW_QUALITY)).decode(),
    }
