"""Options that the commands `train detector`, `train fadi` and `eval detector` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fewsight.core.errors import FewsightError

if TYPE_CHECKING:
    from fewsight_export.detection.class_association import AssociationOptions

DetectionDatasetArgument = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="A directory or zip file of images with Pascal VOC or COCO annotations, or a COCO file."
    ),
]
ShotCountOption = Annotated[int, typer.Option("--shots", min=1, help="Support boxes per class.")]


@dataclass(kw_only=True)
class FewShotDetectorOptions:
    dataset_path: DetectionDatasetArgument
    base_path: Annotated[Path, typer.Option("--base", help="A base detector from `train detector`.")]
    explicit_pairs: Annotated[list[str] | None, typer.Option("--pair", help="NOVEL=BASE, such as honey=jam.")] = None
    synsets: Annotated[
        list[str] | None, typer.Option("--synset", help="The WordNet synset of a class, such as cake=cake.n.03.")
    ] = None
    visual_only: Annotated[
        bool, typer.Option("--by-looks", help="Associate classes by visual similarity, not by their names.")
    ] = False
    novel_classes: Annotated[
        str, typer.Option("--novel", help="Comma-separated novel classes.", show_default="all except the base classes")
    ] = ""

    def create_association_options(self) -> "AssociationOptions":
        from fewsight_export.detection.class_association import AssociationOptions

        explicit_pairs = _parse_assignments(self.explicit_pairs, "--pair")
        return AssociationOptions(explicit_pairs, _parse_assignments(self.synsets, "--synset"), self.visual_only)


def split_comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _parse_assignments(values: list[str] | None, flag: str) -> dict[str, str]:
    """Parse the repeated, comma-separated NAME=NAME `values` of `flag`."""
    assignments = [[name.strip() for name in item.split("=")] for item in split_comma_list(",".join(values or []))]
    for names in assignments:
        if len(names) != 2 or not all(names):
            raise FewsightError(f"{flag} expects NAME=NAME, got {'='.join(names)!r}")
    return dict(assignments)
