"""Surface colors of objects. Print has strong edges and pictures of objects, none of which is an object."""

import string

import cv2
import numpy as np

from fewsight.core.geometry import Size
from fewsight_export.objects.synthesis import drawing
from fewsight_export.objects.synthesis.assets import SceneAssets
from fewsight_export.objects.synthesis.sampler import Color, Sampler

WHITE, BLACK = (240.0, 240.0, 240.0), (20.0, 20.0, 20.0)

_FONTS = (cv2.FONT_HERSHEY_SIMPLEX, cv2.FONT_HERSHEY_DUPLEX, cv2.FONT_HERSHEY_TRIPLEX, cv2.FONT_HERSHEY_SCRIPT_COMPLEX)
_ALPHABETS = (string.ascii_uppercase, string.ascii_lowercase, string.ascii_letters + string.digits)
_GLYPH_SIZE = 24


def generate_material(sampler: Sampler, assets: SceneAssets, size: Size, color: Color | None = None) -> np.ndarray:
    """Return an unprinted surface: flat, mottled, or a close-up of a photo."""
    if color is None and assets.photos and sampler.sample_bool(0.25):
        return drawing.sample_crop(sampler, sampler.choice(assets.photos), size, 0.05, 0.3)
    image = drawing.create_canvas(size, color or sampler.sample_color())
    if color is None and sampler.sample_bool(0.35):
        opacity = sampler.sample_fractal_noise(size, max(size) * sampler.uniform(0.15, 1)) * sampler.uniform(0.2, 1)
        image = drawing.blend(image, drawing.create_canvas(size, sampler.sample_color()), opacity.clip(0, 1))
    if sampler.sample_bool(0.6):
        grain = sampler.sample_noise(size, sampler.sample_log_uniform(1.5, 12), sampler.sample_log_uniform(1.5, 30))
        image = drawing.multiply(image, 1 + grain * sampler.sample_log_uniform(0.01, 0.15))
    return image


def generate_artwork(sampler: Sampler, assets: SceneAssets, size: Size) -> np.ndarray:
    """Return the print of a package, in any of the four orientations."""
    quarter_turns = sampler.randrange(4)
    size = size[::-1] if quarter_turns % 2 else size
    palette = [sampler.sample_color() for _ in range(sampler.randint(2, 4))]
    is_photo = bool(assets.photos) and sampler.sample_bool(0.25)
    if is_photo:
        image = drawing.sample_crop(sampler, sampler.choice(assets.photos), size, 0.25, 0.7)
    else:
        image = generate_material(sampler, assets, size, palette[0] if sampler.sample_bool(0.75) else None)
    elements = {_draw_band: 3, _draw_badge: 2, _draw_picture: 3, _draw_pattern: 0.7, _draw_barcode: 0.5}
    for _ in range(sampler.randint(0, 2) if is_photo else sampler.randint(1, 5)):
        sampler.sample_weighted(elements)(sampler, assets, image, sampler.choice([*palette[1:], WHITE]))
    for _ in range(sampler.randint(0, 3)):
        _draw_paragraph(sampler, image, sampler.choice([*palette, WHITE, BLACK]))
    for _ in range(sampler.randint(0, 1) if is_photo else sampler.randint(0, 3)):
        draw_text(sampler, image, sampler.choice([*palette[1:], WHITE, BLACK]), size[0] * sampler.uniform(0.3, 0.9))
    return np.ascontiguousarray(np.rot90(image, quarter_turns))


def draw_text(sampler: Sampler, image: np.ndarray, color: Color, width: float) -> None:
    """Draw a word of `width` pixels, in Latin letters or in glyphs of random strokes."""
    glyph_count = sampler.randint(2, 8)
    mask = drawing.create_mask((glyph_count * _GLYPH_SIZE + 8, _GLYPH_SIZE + 12))
    if sampler.sample_bool(0.7):
        word = "".join(sampler.choices(sampler.choice(_ALPHABETS), k=glyph_count))
        cv2.putText(mask, word, (4, _GLYPH_SIZE + 2), sampler.choice(_FONTS), 0.9, 255, sampler.randint(1, 3))
    else:
        strokes = 6 * sampler.arrays.integers(1, 5, (glyph_count, 6, 2, 2), np.int32)
        strokes[..., 0] += _GLYPH_SIZE * np.arange(glyph_count, dtype=np.int32)[:, None, None]
        cv2.polylines(mask, list(strokes.reshape(-1, 2, 2)), False, 255, sampler.randint(1, 3))
    x, _, text_width, _ = cv2.boundingRect(mask)
    mask = mask[:, max(x - 3, 0) : x + text_width + 3]
    height = min(width * mask.shape[0] / mask.shape[1] * sampler.uniform(0.8, 1.6), 0.8 * image.shape[0])
    size = (max(2, int(width)), max(2, int(height)))
    x, y = int(sampler.triangular(0, image.shape[1] - size[0])), sampler.randint(0, max(image.shape[0] - size[1], 0))
    if sampler.sample_bool(0.35):
        outline = cv2.resize(cv2.dilate(mask, np.ones((5, 5), np.uint8)), size)
        drawing.paste(image, drawing.create_canvas(size, sampler.sample_color()), outline, x, y)
    drawing.paste(image, drawing.create_canvas(size, color), cv2.resize(mask, size), x, y)


def draw_label(sampler: Sampler, assets: SceneAssets, image: np.ndarray) -> None:
    """Draw a sticker that covers a part of `image`."""
    width, height = drawing.get_size(image)
    size = (max(4, int(width * sampler.uniform(0.2, 0.7))), max(4, int(height * sampler.uniform(0.2, 0.7))))
    if sampler.sample_bool(0.4):
        label = generate_artwork(sampler, assets, size)
    else:
        label = drawing.create_canvas(size, WHITE)
        _draw_paragraph(sampler, label, BLACK)
        _draw_barcode(sampler, assets, label, WHITE)
    x, y = (int(sampler.triangular(0, max(margin, 0))) for margin in (width - size[0], height - size[1]))
    drawing.paste(image, label, ~drawing.create_mask(size), x, y)


def _draw_band(sampler: Sampler, assets: SceneAssets, image: np.ndarray, color: Color) -> None:
    """Fill the area between two straight or wavy lines that cross the image."""
    x = np.linspace(-0.1, 1.1, 16)
    y = sampler.uniform(-0.1, 0.9) + np.zeros_like(x)
    if sampler.sample_bool(0.5):
        y += sampler.gauss(0, 0.3) * (x - 0.5) + sampler.uniform(0, 0.15) * np.sin(sampler.uniform(2, 7) * x)
    thickness = sampler.choice([-1, 1, sampler.uniform(0.02, 0.4)])
    points = np.column_stack([np.r_[x, x[::-1]], np.r_[y, y[::-1] + thickness]])
    drawing.draw_polygon(image, points[:, :: sampler.choice([1, -1])] * drawing.get_size(image), color)


def _sample_panel(sampler: Sampler, image: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Return the mask and position of an ellipse or a rectangle."""
    width, height = drawing.get_size(image)
    size = (max(4, int(width * sampler.uniform(0.2, 0.9))), max(4, int(height * sampler.uniform(0.15, 0.7))))
    mask = drawing.create_mask(size)
    if sampler.sample_bool(0.5):
        cv2.ellipse(mask, ((size[0] / 2, size[1] / 2), size, 0), 255, cv2.FILLED, cv2.LINE_AA)
    else:
        drawing.draw_polygon(mask, drawing.create_rounded_rectangle(size, min(size) * sampler.uniform(0, 0.3)), 255)
    return mask, int(sampler.triangular(0, width - size[0])), int(sampler.uniform(0, height - size[1]))


def _draw_badge(sampler: Sampler, assets: SceneAssets, image: np.ndarray, color: Color) -> None:
    mask, x, y = _sample_panel(sampler, image)
    badge = drawing.create_canvas(drawing.get_size(mask), color)
    if sampler.sample_bool(0.6):
        draw_text(sampler, badge, sampler.sample_color(), 0.8 * badge.shape[1])
    if sampler.sample_bool(0.4):
        contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(badge, contours, -1, sampler.sample_color(), sampler.randint(2, 6))
    drawing.paste(image, badge, mask, x, y)


def _draw_picture(sampler: Sampler, assets: SceneAssets, image: np.ndarray, color: Color) -> None:
    mask, x, y = _sample_panel(sampler, image)
    size = drawing.get_size(mask)
    if assets.cutouts and sampler.sample_bool(0.35):
        cutout = cv2.resize(sampler.choice(assets.cutouts), size)
        drawing.paste(image, cv2.cvtColor(cutout, cv2.COLOR_RGBA2RGB), cutout[..., 3], x, y)
    elif assets.photos:
        drawing.paste(image, drawing.sample_crop(sampler, sampler.choice(assets.photos), size, 0.15, 0.7), mask, x, y)


def _draw_pattern(sampler: Sampler, assets: SceneAssets, image: np.ndarray, color: Color) -> None:
    size = drawing.get_size(image)
    if sampler.sample_bool(0.5):
        image[sampler.sample_noise(size, sampler.uniform(3, 25)) > sampler.uniform(0.3, 1.3)] = color
        return
    period, slant = sampler.randint(5, 30), sampler.choice([0, size[1]])
    for x in range(-slant, size[0], period):
        cv2.line(image, (x, 0), (x + slant, size[1]), color, max(1, period // 3))


def _draw_barcode(sampler: Sampler, assets: SceneAssets, image: np.ndarray, color: Color) -> None:
    x, y = sampler.sample_point(drawing.get_size(image))
    area = image[y : y + sampler.randint(8, 25), x : x + sampler.randint(16, 45)]
    area[:] = WHITE
    bars = area[2:-2, 3:-3]
    bars[:, sampler.arrays.random(bars.shape[1]) < 0.5] = BLACK


def _draw_paragraph(sampler: Sampler, image: np.ndarray, color: Color) -> None:
    """Draw lines of text that are too small to resolve."""
    width, height = drawing.get_size(image)
    x, y = int(width * sampler.uniform(0.05, 0.5)), int(height * sampler.uniform(0.05, 0.9))
    area = image[y : y + int(height * sampler.uniform(0.05, 0.5)), x : int(width * sampler.uniform(0.6, 0.95))]
    line_height = sampler.randint(3, 7)
    is_line = np.arange(area.shape[0]) % line_height < 0.6 * line_height
    area[is_line[:, None] & (sampler.arrays.random(area.shape[:2]) < 0.55)] = color
