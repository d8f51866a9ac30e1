"""Groups of unknown objects."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Response

from fewsight.web.api.dependencies import JPEG_ROUTE, Context, create_jpeg_response
from fewsight.web.api.schemas import GalleryClass, LabelUpdate, UnknownGroupInfo

router = APIRouter(tags=["unknowns"], prefix="/unknowns")

GroupId = Annotated[int, Path(ge=1, le=2**62)]


@router.get("", name="groups", response_model=list[UnknownGroupInfo])
def list_groups(context: Context) -> Any:
    """The most often observed first."""
    return [vars(group) | {"crops": len(group.jpegs)} for group in context.service.gallery.list_unknown_groups()]


@router.get("/{id}/crops/{index}", name="crop", **JPEG_ROUTE)
def get_crop(context: Context, id: GroupId, index: Annotated[int, Path(ge=0)]) -> Response:
    """Index 0 is the best crop."""
    return create_jpeg_response(context.service.gallery.read_unknown_crop(id, index), is_cacheable=False)


@router.post("/{id}/name", name="name")
def enroll_group(context: Context, id: GroupId, update: LabelUpdate) -> GalleryClass:
    """Move a group's crops into a new or existing class. The label `_unknown` makes them negative examples."""
    return GalleryClass(label=update.label, photos=context.service.gallery.enroll_unknown_group(id, update.label))


@router.delete("/{id}", name="dismiss", status_code=204)
def dismiss_group(context: Context, id: GroupId) -> None:
    context.service.gallery.dismiss_unknown_group(id)
