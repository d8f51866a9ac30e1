"""Empty belts, tables, trays and counters, with everything on them that is not an object."""

import cv2
import numpy as np

from fewsight.core.geometry import Size
from fewsight_export.objects.synthesis import drawing
from fewsight_export.objects.synthesis.assets import SceneAssets
from fewsight_export.objects.synthesis.sampler import Sampler, convert_hsv


def generate_background(sampler: Sampler, assets: SceneAssets, size: Size) -> np.ndarray:
    """Return a procedural scene. Its structures are axis-aligned; `sample_view` rotates them."""
    image = _generate_floor(sampler, assets, size)
    for _ in range(sampler.choice([0, 0, 1, 2, 3])):
        sampler.choice([_draw_seams, _draw_scratches, _draw_stains, _draw_specks])(sampler, image)
    structure = sampler.sample_weighted({None: 4, _draw_belt_edges: 3.5, _draw_wall: 1.5, _draw_tray: 1.5})
    if structure:
        structure(sampler, assets, image)
    return image


def sample_view(sampler: Sampler, background: np.ndarray, size: Size, distortion: float) -> np.ndarray:
    """Return `background` from a random viewpoint. `distortion`, from 0 to 1, scales rotation and perspective."""
    corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)], np.float32)
    source = np.roll(corners, sampler.randrange(4), axis=0)[:: sampler.choice([1, -1])]
    angle = distortion * sampler.choice([0, sampler.gauss(0, 0.05), sampler.gauss(0, 0.05), sampler.uniform(-0.8, 0.8)])
    source = source + sampler.arrays.normal(0, distortion * sampler.choice([0, 0.03, 0.15]), (4, 2)).clip(-0.3, 0.3)
    source = source @ create_rotation(angle) * sampler.uniform(0.8, 1)
    source = (source + 1) / 2 * drawing.get_size(background)
    homography = cv2.getPerspectiveTransform(source.astype(np.float32), (corners + 1) / 2 * np.array(size, np.float32))
    return cv2.warpPerspective(background, homography, size, borderMode=cv2.BORDER_REPLICATE)


def create_rotation(angle: float) -> np.ndarray:
    return np.array([(np.cos(angle), -np.sin(angle)), (np.sin(angle), np.cos(angle))])


def _generate_floor(sampler: Sampler, assets: SceneAssets, size: Size) -> np.ndarray:
    texture = sampler.sample_weighted(
        {
            _generate_smooth_texture: 5,
            _generate_rough_texture: 3,
            _generate_grain: 2.5,
            _generate_lattice: 2,
            _generate_slats: 1.2,
        }
    )
    color = sampler.sample_surface_color()
    if texture is _generate_grain and sampler.sample_bool(0.6):  # Wood.
        color = convert_hsv(sampler.uniform(0.04, 0.12), sampler.uniform(0.25, 0.7), sampler.uniform(0.3, 0.9))
    image = drawing.multiply(drawing.create_canvas(size, color), 1 + texture(sampler, size))
    if assets.photos and sampler.sample_bool(0.2):  # Faint reflections, with the statistics of a real image.
        photo = drawing.sample_crop(sampler, sampler.choice(assets.photos), size, 0.05, 0.4)
        weight = sampler.uniform(0.05, 0.25)
        image = cv2.addWeighted(image, 1 - weight, drawing.blur(photo, sampler.uniform(0, 12)), weight, 0)
    return image


def _generate_smooth_texture(sampler: Sampler, size: Size) -> np.ndarray:
    return sampler.sample_noise(size, sampler.uniform(30, 300)) * sampler.uniform(0, 0.05)


def _generate_rough_texture(sampler: Sampler, size: Size) -> np.ndarray:
    """Rubber, concrete, granite, or a creased sheet."""
    noise = sampler.sample_fractal_noise(size, sampler.sample_log_uniform(2, 90))
    if sampler.sample_bool(0.3):
        noise = np.sqrt(abs(noise)) * 2 - 1.5
    return noise * sampler.sample_log_uniform(0.02, 0.2)


def _generate_grain(sampler: Sampler, size: Size) -> np.ndarray:
    """Wood, brushed steel, or the wear marks of a belt."""
    streaks = sampler.sample_noise(size, sampler.uniform(40, 400), sampler.uniform(1.5, 5))
    rings = np.sin(sampler.sample_noise(size, sampler.uniform(150, 600), 50) * sampler.uniform(1, 14))
    return streaks * sampler.uniform(0.01, 0.12) + rings * sampler.uniform(0, 0.12)


def _generate_lattice(sampler: Sampler, size: Size) -> np.ndarray:
    """Mesh, perforations, tread, tiles or checked cloth."""
    period = int(sampler.sample_log_uniform(4, 90))
    cell_size = (period, max(3, int(period * sampler.choice([1, 1, sampler.uniform(0.4, 2.5)]))))
    x, y = drawing.create_grid(cell_size)
    line_start = 1 - 2 / period * sampler.uniform(0.5, 2)
    cells = [(abs(x) > line_start) | (abs(y) > line_start), abs(abs(x) - abs(y)) < 3 / period]
    if period < 24:  # Larger filled cells would be objects.
        cells += [np.hypot(x, y) < sampler.uniform(0.3, 0.8), (x > 0) ^ (y > 0), 0.5 * (x > 0) + 0.5 * (y > 0)]
    cell = sampler.choice(cells).astype(np.float32)
    if sampler.sample_bool(0.3):
        cell = np.vstack([cell, np.roll(cell, period // 2, axis=1)])
    pattern = np.tile(cell, (size[1] // len(cell) + 1, size[0] // period + 1))[: size[1], : size[0]]
    return pattern * sampler.uniform(-0.8, 0.6) + _generate_smooth_texture(sampler, size)


def _generate_slats(sampler: Sampler, size: Size) -> np.ndarray:
    """Rollers, ribs or planks."""
    phases = np.arange(size[0], dtype=np.float32) / sampler.sample_log_uniform(5, 70) % 1
    profile = np.sin(np.pi * (phases / sampler.uniform(0.55, 1)).clip(0, 1)).clip(0) ** sampler.uniform(0.1, 2)
    highlight = np.exp(-(((phases - sampler.uniform(0.2, 0.5)) * 14) ** 2)) * sampler.uniform(0, 0.6)
    streaks = sampler.sample_noise(size, 4, 120) * sampler.uniform(0, 0.06)
    return (profile - 1 + highlight) * sampler.uniform(0.1, 0.9) + streaks


def _apply_marks(sampler: Sampler, image: np.ndarray, mask: np.ndarray, max_opacity: float) -> None:
    """Lighten or darken `image` where `mask` is set."""
    level = sampler.choice([0, 255])
    opacity = drawing.convert_to_opacity(mask) * sampler.uniform(0.1, max_opacity)
    image[:] = drawing.blend(image, np.full_like(image, level), opacity)


def _draw_seams(sampler: Sampler, image: np.ndarray) -> None:
    """Joints, lacing, folds and strips of tape that cross the floor."""
    width, height = size = drawing.get_size(image)
    mask = drawing.create_mask(size)
    for _ in range(sampler.randint(1, 4)):
        along = np.linspace(0, 1, 12)
        across = sampler.random() + sampler.gauss(0, 0.03) * along
        across += sampler.arrays.normal(0, sampler.choice([0, 0.004]), len(along))
        points = np.column_stack([across * width, along * height])[:, :: sampler.choice([1, 1, -1])].astype(np.int32)
        cv2.polylines(mask, [points], False, 255, int(sampler.sample_log_uniform(1, 16)), cv2.LINE_AA)
    if sampler.sample_bool(0.2):
        mask[np.arange(height) % sampler.randint(4, 10) < 2] = 0
    elif sampler.sample_bool(0.5):
        mask = (mask * (0.5 + sampler.sample_fractal_noise(size, 30) / 2).clip(0, 1)).astype(np.uint8)
    _apply_marks(sampler, image, mask, 0.7)


def _draw_scratches(sampler: Sampler, image: np.ndarray) -> None:
    size = drawing.get_size(image)
    mask, spread = drawing.create_mask(size), (sampler.uniform(2, 25), sampler.uniform(1, 12))
    for _ in range(int(sampler.sample_log_uniform(2, 40))):
        points = sampler.sample_point(size) + sampler.arrays.normal(spread, 3, (sampler.randint(2, 5), 2)).cumsum(0)
        cv2.polylines(mask, [points.astype(np.int32)], False, sampler.randint(60, 255), 1, cv2.LINE_AA)
    _apply_marks(sampler, image, mask, 0.6)


def _draw_stains(sampler: Sampler, image: np.ndarray) -> None:
    noise = sampler.sample_fractal_noise(drawing.get_size(image), sampler.uniform(15, 120))
    mask = ((noise - sampler.uniform(0.5, 1.8)) * sampler.sample_log_uniform(100, 700)).clip(0, 255)
    _apply_marks(sampler, image, mask.astype(np.uint8), 0.4)


def _draw_specks(sampler: Sampler, image: np.ndarray) -> None:
    size = drawing.get_size(image)
    mask = drawing.create_mask(size)
    for _ in range(int(sampler.sample_log_uniform(2, 80))):
        ellipse = (sampler.sample_point(size), (sampler.uniform(1, 6), sampler.uniform(1, 3)), sampler.uniform(0, 180))
        cv2.ellipse(mask, ellipse, sampler.randint(80, 255), cv2.FILLED, cv2.LINE_AA)
    _apply_marks(sampler, image, mask, 0.9)


def _generate_surroundings(sampler: Sampler, assets: SceneAssets, size: Size) -> np.ndarray:
    """Return what lies beyond the work surface: another floor, machinery, or a room out of focus."""
    if assets.photos and sampler.sample_bool(0.15):
        photo = drawing.sample_crop(sampler, sampler.choice(assets.photos), size, 0.4, 1)
        gray = cv2.cvtColor(cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        return drawing.blur(cv2.addWeighted(photo, 0.25, gray, sampler.uniform(0.2, 0.7), 0), sampler.uniform(6, 24))
    image = _generate_floor(sampler, assets, size)
    for _ in range(sampler.choice([0, 0, 3, 8])):  # Beams and cables, which leave the frame.
        (x, y), color = sampler.sample_point(size), sampler.sample_surface_color()
        end = (x + sampler.choice([0, sampler.randint(-150, 150)]), sampler.choice([-size[1], 2 * size[1]]))
        cv2.line(image, (x, size[1] // 2 + y // 8), end, color, int(sampler.sample_log_uniform(2, 70)), cv2.LINE_AA)
    return image


def _draw_rail(sampler: Sampler, image: np.ndarray, y: int) -> None:
    """Draw a horizontal extrusion, with grooves, bolts and a shadow."""
    rail = image[max(y, 0) : max(y, 0) + int(sampler.sample_log_uniform(3, 45))]
    if not rail.size:
        return
    size = drawing.get_size(rail)
    profile = 1 + sampler.sample_noise(size, 2000, sampler.uniform(1.5, 12)) * sampler.uniform(0.05, 0.35)
    rail[:] = drawing.multiply(drawing.create_canvas(size, sampler.sample_surface_color()), profile)
    if sampler.sample_bool(0.35):
        color, radius = sampler.sample_surface_color(), min(size[1] // 4 + 1, 5)
        for x in range(sampler.randrange(50), size[0], sampler.randint(25, 160)):
            cv2.circle(rail, (x, size[1] // 2), radius, color, cv2.FILLED, cv2.LINE_AA)
            cv2.circle(rail, (x, size[1] // 2), radius, (40, 40, 40), 1, cv2.LINE_AA)
    distances = abs(np.arange(len(image), dtype=np.float32) - y - size[1] / 2) - size[1] / 2
    gain = 1 - (distances > 0) * np.exp(-abs(distances) / sampler.uniform(1, 10)) * sampler.uniform(0, 0.7)
    image[:] = drawing.multiply(image, np.repeat(gain[:, None], size[0], axis=1))


def _draw_belt_edges(sampler: Sampler, assets: SceneAssets, image: np.ndarray) -> None:
    width, height = drawing.get_size(image)
    surroundings = _generate_surroundings(sampler, assets, (width, height))
    top, bottom = int(height * sampler.uniform(0.02, 0.33)), int(height * sampler.uniform(0.67, 0.98))
    image[:top], image[bottom:] = surroundings[:top], surroundings[bottom:]
    for y in (top - 10, bottom):
        for _ in range(sampler.choice([0, 1, 1, 2])):
            _draw_rail(sampler, image, y + sampler.randint(-10, 10))


def _draw_wall(sampler: Sampler, assets: SceneAssets, image: np.ndarray) -> None:
    """A side view: a wall above the horizon, and the front edge of the surface below."""
    width, height = drawing.get_size(image)
    horizon = int(height * sampler.uniform(0.25, 0.75))
    image[:horizon] = _generate_surroundings(sampler, assets, (width, height))[:horizon]
    for y in (horizon - 3, int(height * sampler.uniform(0.8, 1))):
        if sampler.sample_bool(0.5):
            _draw_rail(sampler, image, y)


def _draw_tray(sampler: Sampler, assets: SceneAssets, image: np.ndarray) -> None:
    """A tray, mat or plate that fills most of the frame."""
    size = drawing.get_size(image)
    mask = drawing.create_mask(size)
    radius = min(size) * sampler.choice([0.01, 0.05, 0.12, 0.5])
    outline = drawing.create_rounded_rectangle(size, radius, min(size) * sampler.uniform(0.02, 0.14))
    drawing.draw_polygon(mask, outline + sampler.arrays.normal(0, 0.03 * min(size), 2), 255)
    opacity = drawing.convert_to_opacity(mask)
    slopes = drawing.blur(opacity, sampler.uniform(4, 30))
    rim = np.sin(slopes * np.pi * sampler.choice([1, 2, 4])) * sampler.uniform(-0.4, 0.3)
    tray = drawing.multiply(image, 1 + rim)
    surroundings = drawing.multiply(_generate_surroundings(sampler, assets, size), 1 - slopes * sampler.random())
    image[:] = drawing.blend(surroundings, tray, opacity)
