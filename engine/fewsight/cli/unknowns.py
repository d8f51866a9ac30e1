"""The `unknowns` commands."""

import json
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fewsight.cli.options import GalleryOption, JsonOption, StateOption
from fewsight.cli.output import print_table

if TYPE_CHECKING:
    from fewsight.storage.strangers import Strangers
    from fewsight.storage.unknown_store import Group

_MAX_GROUP_ID = 2**62  # Within SQLite's 64-bit integers.

GroupIdArgument = Annotated[
    int, typer.Argument(metavar="GROUP", min=1, max=_MAX_GROUP_ID, help="An id from `unknowns list` or a `left` event.")
]

app = typer.Typer(help="Review the unknown objects that a daemon has recorded, and enroll them.", no_args_is_help=True)
log = logging.getLogger(__name__)


@app.command("list")
def list_groups(
    gallery_directory: GalleryOption,
    state_directory: StateOption = None,
    crop_directory: Annotated[
        Path | None, typer.Option("--save", help="Write each group's best crops to this directory.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the groups of unknown objects, and how often each was observed."""
    unknowns = _open_unknowns(gallery_directory, state_directory)
    groups = unknowns.groups()
    if not groups:
        log.info("no unknown objects in %s yet", unknowns.state_directory)
        return
    if crop_directory:
        crop_directory.mkdir(parents=True, exist_ok=True)
        for group in groups:
            for crop_number, jpeg in enumerate(group.jpegs, 1):
                (crop_directory / f"group-{group.id}-{crop_number}.jpg").write_bytes(jpeg)
    if as_json:
        for group in groups:
            print(json.dumps(_serialize_group(group)))
    else:
        rows = [
            (group.id, group.sightings, _format_time(group.last_seen), group.camera, group.nearest) for group in groups
        ]
        print_table(None, ("group", "observations", "last observed", "camera", "nearest class"), rows)


@app.command("name")
def enroll_group(
    group_id: GroupIdArgument,
    label: Annotated[str, typer.Argument(help="A new or existing class.")],
    gallery_directory: GalleryOption,
    state_directory: StateOption = None,
) -> None:
    """Add a group's crops to a class of the gallery. A running daemon reloads the gallery."""
    _log_added_images(_open_unknowns(gallery_directory, state_directory).name(group_id, label))


@app.command("reject")
def reject_group(
    group_id: GroupIdArgument, gallery_directory: GalleryOption, state_directory: StateOption = None
) -> None:
    """Add a group's crops to _unknown/ as negative examples, which raises the unknown score of similar objects."""
    _log_added_images(_open_unknowns(gallery_directory, state_directory).reject(group_id))


@app.command("dismiss")
def dismiss_group(
    group_id: GroupIdArgument, gallery_directory: GalleryOption, state_directory: StateOption = None
) -> None:
    """Delete a group and its crops."""
    _open_unknowns(gallery_directory, state_directory).dismiss(group_id)


def _open_unknowns(gallery_directory: Path, state_directory: Path | None) -> "Strangers":
    from fewsight.storage.strangers import Strangers

    return Strangers(gallery_directory, state_directory)


def _serialize_group(group: "Group") -> dict[str, Any]:
    return {
        "id": group.id,
        "sightings": group.sightings,
        "first_seen": group.first_seen,
        "last_seen": group.last_seen,
        "camera": group.camera,
        "nearest": group.nearest,
        "crops": len(group.jpegs),
    }


def _format_time(timestamp: float) -> str:
    return time.strftime("%x %X", time.localtime(timestamp))


def _log_added_images(paths: list[Path]) -> None:
    log.info("added %d %s to %s", len(paths), "image" if len(paths) == 1 else "images", paths[0].parent)
