"""ETH-80 objects in another hue, pose or scene, cut out with their masks."""

import cv2
import numpy as np

from tests.helpers.datasets import DATA_DIRECTORY

_WARM_LIGHT_GAINS = (0.8, 1, 1.15)  # Blue, green, red.
_FLOOR_LEVEL, _FLOOR_TEXTURE_STD, _FLOOR_GRID_SIZE = 120, 8, 24
_HUE_PERIOD = 180  # OpenCV's unit is 2 degrees.


def list_photos(label):
    return sorted((DATA_DIRECTORY / "eth" / label).iterdir())


def read_object(path):
    """Return the BGR photo, and the object's mask of shape (height, width, 1)."""
    image = cv2.imread(path)
    mask = cv2.imread(DATA_DIRECTORY / "eth-masks" / path.parent.name / f"{path.stem}.png", cv2.IMREAD_GRAYSCALE)
    return image, cv2.resize((mask > 0).astype(np.float32), image.shape[1::-1])[..., None]


def composite_object(image, mask, background):
    return (image * mask + background * (1 - mask)).clip(0, 255).astype(np.uint8)


def shift_hue(path, degrees):
    """The background keeps its hue."""
    image, mask = read_object(path)
    hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
    hsv[..., 0] = (hsv[..., 0].astype(int) + degrees // 2) % _HUE_PERIOD
    return composite_object(cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR), mask, image)


def move_to_other_scene(path, rng):
    """Return the object at a random angle, on a gray floor and under warm light."""
    image, mask = read_object(path)
    height, width = image.shape[:2]
    rotation = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(0, 360), 1)
    image, mask = (cv2.warpAffine(layer, rotation, (width, height)) for layer in (image, mask))
    floor = cv2.resize(rng.normal(_FLOOR_LEVEL, _FLOOR_TEXTURE_STD, (_FLOOR_GRID_SIZE,) * 2), (width, height))
    return composite_object(image * _WARM_LIGHT_GAINS, mask[..., None], floor[..., None] * _WARM_LIGHT_GAINS)
