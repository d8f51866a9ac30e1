"""Illumination, and the defects of lenses, sensors and codecs. None of them moves an object."""

import cv2
import numpy as np

from fewsight_export.objects.synthesis import drawing
from fewsight_export.objects.synthesis.sampler import Sampler

_FIELD_STRIDE = 8  # Smooth fields are computed at a lower resolution.


def simulate_camera(sampler: Sampler, image: np.ndarray) -> np.ndarray:
    image = _apply_illumination(sampler, image)
    if sampler.sample_bool(0.25):
        image = _add_glare(sampler, image)
    image = _apply_blur(sampler, _apply_tone_curve(sampler, image))
    if sampler.sample_bool(0.06):
        timestamp = "{}-{:02}-{:02} {:02}:{:02}:{:02}".format(
            *(sampler.randrange(n) for n in (3000, 13, 29, 24, 60, 60))
        )
        origin = (sampler.randrange(image.shape[1] // 2), sampler.choice([16, image.shape[0] - 8]))
        color = sampler.choice([(255, 255, 255), sampler.sample_color()])
        cv2.putText(image, timestamp, origin, cv2.FONT_HERSHEY_SIMPLEX, sampler.uniform(0.3, 0.6), color)
    if sampler.sample_bool(0.5):
        amplitude = int(sampler.sample_log_uniform(2, 16))
        noise = np.frombuffer(sampler.arrays.bytes(image.size), np.uint8).reshape(image.shape)
        image = cv2.addWeighted(image, 1, noise, amplitude / 128, -amplitude)
    if sampler.sample_bool(0.65):
        encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, sampler.randint(30, 95)])[1]
        image = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
    return image


def _apply_illumination(sampler: Sampler, image: np.ndarray) -> np.ndarray:
    """Apply uneven light, vignetting, and the shadows of things outside the frame."""
    size = width, height = drawing.get_size(image)
    field_size = (width // _FIELD_STRIDE, height // _FIELD_STRIDE)
    x, y = drawing.create_grid(field_size)
    gain = np.exp(sampler.sample_noise(field_size, 30) * sampler.uniform(0, 0.2))
    gain *= 1 - sampler.uniform(0, 0.5) ** 2 * ((x - sampler.gauss(0, 0.2)) ** 2 + (y - sampler.gauss(0, 0.2)) ** 2)
    if sampler.sample_bool(0.2):
        shadow = sampler.sample_noise(field_size, sampler.uniform(6, 50), sampler.uniform(6, 50)) - 0.4
        gain *= 1 - (shadow * sampler.uniform(1, 8)).clip(0, 1) * sampler.uniform(0.15, 0.55)
    return drawing.multiply(image, cv2.resize(gain, size))


def _add_glare(sampler: Sampler, image: np.ndarray) -> np.ndarray:
    size = width, height = drawing.get_size(image)
    field_size = (width // 2, height // 2)
    glare = drawing.create_mask(field_size)
    for _ in range(sampler.randint(1, 3)):
        axes = (sampler.sample_log_uniform(4, 120), sampler.sample_log_uniform(3, 50))
        ellipse = (sampler.sample_point(field_size), axes, sampler.choice([0, 90, sampler.uniform(0, 180)]))
        cv2.ellipse(glare, ellipse, sampler.randint(40, 255), cv2.FILLED)
    glare = drawing.blur(glare, sampler.sample_log_uniform(4, 30))
    if sampler.sample_bool(0.5):  # A rough surface breaks a reflection up.
        grain = sampler.sample_noise(field_size, sampler.uniform(1, 8), sampler.uniform(1, 8))
        glare = cv2.multiply(glare, 1 + grain * sampler.uniform(0.1, 0.6), dtype=cv2.CV_8U)
    return cv2.add(image, cv2.cvtColor(cv2.resize(glare, size), cv2.COLOR_GRAY2RGB))


def _apply_tone_curve(sampler: Sampler, image: np.ndarray) -> np.ndarray:
    """Vary saturation, white balance, exposure, gamma and black level."""
    saturation = 0 if sampler.sample_bool(0.06) else sampler.uniform(0.6, 1.2)
    image = cv2.transform(image, saturation * np.eye(3) + (1 - saturation) / 3)
    exposure = sampler.uniform(0.35, 1.5) if sampler.sample_bool(0.2) else sampler.uniform(0.8, 1.2)
    gains = exposure * np.exp(sampler.arrays.normal(0, 0.05, 3))
    levels = (np.linspace(0, 1, 256)[:, None] * gains).clip(0, 1) ** sampler.sample_log_uniform(0.7, 1.25)
    black_level = sampler.choice([0, sampler.uniform(-15, 40)])
    return cv2.LUT(image, (black_level + levels[None] * (255 - black_level)).clip(0, 255).astype(np.uint8))


def _apply_blur(sampler: Sampler, image: np.ndarray) -> np.ndarray:
    kind = sampler.sample_weighted({"none": 2.5, "defocus": 3.5, "motion": 1.5, "upscaled": 1.5, "sharpened": 1})
    if kind == "defocus":
        return cv2.GaussianBlur(image, (0, 0), sampler.sample_log_uniform(0.4, 1.5))
    if kind == "motion":
        return cv2.blur(image, (sampler.choice([3, 3, 5, 7, 11]), 1)[:: sampler.choice([1, -1])])
    if kind == "upscaled":
        scale = sampler.uniform(0.4, 0.85)
        return cv2.resize(cv2.resize(image, None, fx=scale, fy=scale), drawing.get_size(image))
    if kind == "sharpened":
        amount = sampler.uniform(0.3, 1.2)
        return cv2.addWeighted(image, 1 + amount, cv2.GaussianBlur(image, (5, 5), 0), -amount, 0)
    return image
