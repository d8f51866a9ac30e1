"""Which embedding model to load, and how to feed one that has no metadata."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fewsight.core.errors import FewsightError


@dataclass(frozen=True)
class Preprocessing:
    """How a network wants its input: `(pixel / 255 - mean) / std`, channels in `channel_order`.

    `mean` and `std` have one value for each channel, in that order, or one for all. `size` is
    (width, height), and may be left out if the graph fixes it. `output` names the output to use.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: tuple[int, int] | None = None
    channel_order: Literal["rgb", "bgr"] = "rgb"
    output: str | None = None

    def __post_init__(self) -> None:
        if len(self.mean) not in (1, 3) or len(self.std) not in (1, 3):
            raise FewsightError("mean and std each take one number, or three, such as 0.485,0.456,0.406")
        if not all(value > 0 for value in self.std):
            raise FewsightError(f"std is {self.std}; it must be above 0")
        if any(abs(value) > 1 for value in self.mean):
            raise FewsightError(f"mean is {self.mean}, but pixels run from 0 to 1: divide mean and std by 255")
        if self.channel_order not in ("rgb", "bgr"):
            raise FewsightError(f"the channel order is {self.channel_order!r}; use rgb or bgr")
        if self.size and min(self.size) < 1:
            raise FewsightError(f"the input size is {self.size}; it must be at least 1 pixel")


@dataclass(frozen=True)
class ModelConfig:
    """`name` is a preset or an ONNX file. `preprocessing` is for a file that does not describe itself.

    `refiner` is a self-describing ONNX file that runs on key crops only, as SigLIP 2 does in the preset `large`.
    """

    name: str | Path = "default"
    preprocessing: Preprocessing | None = None
    device: str = "auto"
    refiner: Path | None = None
