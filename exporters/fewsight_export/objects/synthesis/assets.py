"""The real images that scenes are composed from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class SceneAssets:
    """Any of the sequences may be empty.

    Attributes:
        photos: RGB images of anything. Parts of them become print and textures.
        cutouts: RGBA images of one object each, cropped to it.
        backgrounds: RGB images of empty scenes.
        cutout_fraction: The fraction of objects that are cutouts. The others are procedural.
        background_fraction: The fraction of scenes that use one of `backgrounds`.
    """

    photos: Sequence[np.ndarray] = ()
    cutouts: Sequence[np.ndarray] = ()
    backgrounds: Sequence[np.ndarray] = ()
    cutout_fraction: float = 0.16
    background_fraction: float = 0.7
