"""How often a still scene behind an H.264 encoder is reported as frozen, with a hung sensor and with a live one.

python benchmarks/frozen.py
"""

import tempfile
from pathlib import Path

import cv2

import repository_path  # noqa: F401
from tests.helpers.datasets import DATA_DIRECTORY
from tests.helpers.still_video import find_frozen_video_times, write_still_video

SIZE, DURATION_S = (480, 272), 30
DATASETS = ("grocery", "eth")  # One photo of each.
NOISE_LEVELS = (0, 0.5, 2)  # The standard deviation of the sensor's noise. 0 is a hung sensor.
ENCODINGS = {
    "CRF 23, keyframes 1 s apart": {"crf": "23", "g": "10"},
    "CRF 30, 4 s": {"crf": "30", "g": "40"},
    "CRF 23, 25 s": {"crf": "23", "g": "250"},
    "100 kbit/s, 2 s": {"b": "100k", "maxrate": "100k", "bufsize": "200k", "g": "20"},
    "400 kbit/s, 2 s": {"b": "400k", "maxrate": "400k", "bufsize": "800k", "g": "20"},
    "400 kbit/s with a small buffer, 2 s": {"b": "400k", "maxrate": "400k", "bufsize": "60k", "g": "20"},
    "1 Mbit/s, 3 s": {"b": "1M", "maxrate": "1M", "bufsize": "1M", "g": "30"},
}


def main():
    images = [cv2.resize(cv2.imread(str(min((DATA_DIRECTORY / name).rglob("*.jpg")))), SIZE) for name in DATASETS]
    print(f"Seconds until `frozen` for each photo, at the noise levels {NOISE_LEVELS}")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "still.mp4")
        for name, options in ENCODINGS.items():
            cells = []
            for noise_level in NOISE_LEVELS:
                videos = (write_still_video(path, image, noise_level, DURATION_S, **options) for image in images)
                cells.append(
                    ", ".join(f"{times[0]:.0f}" if times else "never" for times in map(find_frozen_video_times, videos))
                )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
