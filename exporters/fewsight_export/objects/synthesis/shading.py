"""Light a surface from its height map, with a random material capture (matcap): a lookup table by surface normal."""

from typing import Literal, NamedTuple

import cv2
import numpy as np

from fewsight_export.objects.synthesis import drawing
from fewsight_export.objects.synthesis.sampler import Sampler

Finish = Literal["matte", "glossy", "metallic"]

_MATCAP_SIZE = 48


class Surface(NamedTuple):
    """An unlit object, seen from the camera.

    Attributes:
        albedo: RGB, defined outside the object too, so that interpolation leaves no fringe.
        alpha: uint8. It is below 255 where the object is transparent.
        heights: float32, in pixels.
    """

    albedo: np.ndarray
    alpha: np.ndarray
    heights: np.ndarray
    finish: Finish


def shade_surface(sampler: Sampler, surface: Surface) -> np.ndarray:
    """Return the lit object as RGBA."""
    slope_x, slope_y = (cv2.Sobel(surface.heights, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    center = (_MATCAP_SIZE - 1) / 2
    scale = center / np.sqrt(1 + slope_x**2 + slope_y**2)
    map_x, map_y = center + slope_x * scale, center + slope_y * scale
    diffuse, specular = (
        cv2.remap(matcap, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        for matcap in _generate_matcaps(sampler, surface.finish)
    )
    pixels = cv2.add(drawing.multiply(surface.albedo, diffuse), cv2.cvtColor(specular, cv2.COLOR_GRAY2RGB))
    # Highlights are opaque, even on glass.
    return np.dstack([pixels, cv2.add(surface.alpha, specular * (surface.alpha > 63))])


def inflate_mask(mask: np.ndarray, bevel_width: float = np.inf) -> np.ndarray:
    """Return the height map of a silhouette whose edges are rounded over `bevel_width` pixels."""
    padded = cv2.copyMakeBorder((mask > 127).view(np.uint8), 1, 1, 1, 1, cv2.BORDER_CONSTANT)
    distances = cv2.distanceTransform(padded, cv2.DIST_L2, cv2.DIST_MASK_5)[1:-1, 1:-1]
    radius = min(bevel_width, float(distances.max()))
    distances = np.minimum(distances, radius)
    return drawing.blur(np.sqrt(distances * (2 * radius - distances)), max(1.1, radius / 5))


def _generate_matcaps(sampler: Sampler, finish: Finish) -> tuple[np.ndarray, np.ndarray]:
    """Return the float32 diffuse gain and the uint8 specular term."""
    size = (_MATCAP_SIZE, _MATCAP_SIZE)
    x, y = drawing.create_grid(size)
    z = np.sqrt((1 - x**2 - y**2).clip(0))
    ambient = sampler.uniform(0.3, 0.85)
    diffuse = ambient + (1 - ambient) * (z + sampler.gauss(0, 0.5) * x + sampler.gauss(0, 0.5) * y).clip(0)
    specular = np.zeros_like(z)
    if finish == "metallic":
        environment = sampler.sample_noise(size, sampler.uniform(6, 20))
        diffuse *= (0.85 + environment * sampler.uniform(0.15, 0.5)).clip(0.1)
    for _ in range(0 if finish == "matte" else sampler.randint(1, 3)):
        distances = np.hypot(x - sampler.gauss(0, 0.4), y - sampler.gauss(0, 0.4))
        highlight = np.exp(-((distances / sampler.sample_log_uniform(0.07, 0.3)) ** 2)) * sampler.uniform(60, 300)
        specular += highlight * (np.hypot(x, y) * 4).clip(0.15, 1)  # A flat face would otherwise be all white.
    return diffuse, specular.clip(0, 255).astype(np.uint8)
