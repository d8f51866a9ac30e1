"""A generated part, good or scratched, for the tests of inspection."""

import cv2
import numpy as np

SIZE = 288
SCRATCH_BOX = (150, 100, 185, 130)


def render_part(rng, *, is_scratched=False, angle=0, floor=(60, 60, 60), gain=1):
    """Return a BGR image of a striped disc with a hole. The scratch is within `SCRATCH_BOX` if `angle` is 0."""
    center = (SIZE // 2 + rng.integers(-3, 4, 2)).tolist()
    stripes = 12 * np.sin(np.arange(SIZE) / 3 + rng.uniform(0, 6))[:, None, None] * np.ones((1, SIZE, 1))
    surface = (stripes + rng.uniform(0.95, 1.05) * np.array([70, 140, 200])).astype(np.uint8)
    if is_scratched:
        cv2.line(surface, SCRATCH_BOX[:2], SCRATCH_BOX[2:], (240, 240, 240), 2, cv2.LINE_AA)
    cv2.circle(surface, (center[0] - 40, center[1] + 20), 14, (30, 30, 90), cv2.FILLED, cv2.LINE_AA)
    surface = cv2.warpAffine(surface, cv2.getRotationMatrix2D(center, angle, 1), (SIZE, SIZE))
    alpha = cv2.circle(np.zeros((SIZE, SIZE), np.uint8), center, 105, 255, cv2.FILLED, cv2.LINE_AA)[..., None] / 255
    image = gain * (surface * alpha + np.array(floor) * (1 - alpha)) + rng.normal(0, 1.5, (SIZE, SIZE, 3))
    return image.clip(0, 255).astype(np.uint8)


def write_parts(directory, count, rng, **options):
    directory.mkdir(parents=True)
    paths = [str(directory / f"{index}.png") for index in range(count)]
    for path in paths:
        cv2.imwrite(path, render_part(rng, **options))
    return paths
