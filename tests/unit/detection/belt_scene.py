"""A small synthetic belt with drawn parts, for the motion detector."""

import cv2
import numpy as np

WIDTH, HEIGHT, FPS = 160, 120, 10
SPEED, PITCH = 8, 90  # In pixels a frame, and in pixels.
PART_SIZE, PART_TOP = 30, 45
PART_COLORS = [(40, 40, 220), (230, 230, 230)]
Y, X = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)


def render_belt(offsets, *, texture_std=2, seam=None, get_gain=lambda index: 1, get_glare=lambda index: 0):
    """Yield (frame, part boxes) for each belt offset. `seam` is (width, gray level)."""
    rng = np.random.default_rng(0)
    length = max(offsets) + WIDTH
    texture = cv2.resize(rng.normal(0, texture_std, (HEIGHT // 2, length // 2)), (length, HEIGHT))
    belt = np.repeat(110 + texture[..., None], 3, axis=2).astype(np.float32)
    for x in range(20, length, 100) if seam else ():
        cv2.line(belt, (x, 0), (x + 6, HEIGHT), (seam[1],) * 3, seam[0])
    part_lefts = [WIDTH + 5 + index * PITCH for index in range(len(PART_COLORS))]
    for left, color in zip(part_lefts, PART_COLORS, strict=True):
        belt[PART_TOP : PART_TOP + PART_SIZE, left : left + PART_SIZE] = color
    noise = rng.normal(0, 1, (3, HEIGHT, WIDTH, 3))
    for index, offset in enumerate(offsets):
        frame = (belt[:, offset : offset + WIDTH] + np.atleast_3d(get_glare(index))) * np.atleast_3d(get_gain(index))
        boxes = [(left - offset, PART_TOP, left - offset + PART_SIZE, PART_TOP + PART_SIZE) for left in part_lefts]
        yield (frame + noise[index % len(noise)]).clip(0, 255).astype(np.uint8), boxes


def create_spot(x, y, sigma):
    return np.exp(-((X - x) ** 2 + (Y - y) ** 2) / (2 * sigma**2))
