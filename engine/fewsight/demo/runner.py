"""Run a daemon and a publisher as child processes, on synthetic images."""

import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fewsight.config.settings import Settings
from fewsight.core.errors import FewsightError
from fewsight.demo.synthetic_images import IMAGES_PER_CLASS, KNOWN_OBJECTS, render_object, write_gallery
from fewsight.imaging.io import write_image
from fewsight.imaging.visualization import draw_predictions
from fewsight.pipeline.pipeline import Pipeline
from fewsight.server.subprocess import FEWSIGHT_COMMAND, start_daemon
from fewsight.transport.subscriber import Message, Subscriber
from fewsight.utils.progress import stderr_console

ResultCallback = Callable[[str, Message], None]

FRAME_LABELS = ("gear", "bolt", "pencil", "die", "chip", "star", "bolt", "gear")

_COLUMN_COUNT = 4
_FRAME_RATE = 4
_RESULT_TIMEOUT_S = 30


def run_demo(output_path: Path, on_result: ResultCallback) -> None:
    """Call `on_result` with each frame's true label and result, then write a grid of the annotated frames."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        gallery_directory = write_gallery(Path(temporary_directory, "gallery"), rng)
        frame_directory = Path(temporary_directory, "frames")
        frames = [render_object(label, rng) for label in FRAME_LABELS]
        for index, frame in enumerate(frames):
            write_image(frame_directory / f"{index}.jpg", frame)
        stderr_console.print(f"Generated a gallery with {IMAGES_PER_CLASS} images each of: {', '.join(KNOWN_OBJECTS)}.")
        stderr_console.print("Starting the daemon. The first start downloads the model and compiles the kernels.")
        Pipeline(Settings(gallery_directory))  # Warms the caches in this process, whose progress bars are visible.

        results = _recognize_frames(gallery_directory, frame_directory, on_result)
    for frame, result in zip(frames, results, strict=True):
        draw_predictions(frame, result["objects"])
    rows = [np.hstack(frames[start : start + _COLUMN_COUNT]) for start in range(0, len(frames), _COLUMN_COUNT)]
    write_image(output_path, np.vstack(rows))


def _recognize_frames(gallery_directory: Path, frame_directory: Path, on_result: ResultCallback) -> list[Message]:
    """Publish the images in `frame_directory` to a new daemon, and return its results."""
    results = []
    with (
        start_daemon("--gallery", gallery_directory) as daemon,
        Subscriber(daemon.results_address, events=False, timeout=_RESULT_TIMEOUT_S) as subscriber,
    ):
        options = ["--camera", "demo", "--to", daemon.lossless_endpoint, "--fps", str(_FRAME_RATE)]
        command = [*FEWSIGHT_COMMAND, "publish", str(frame_directory), *options]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as publisher:
            for label in FRAME_LABELS:
                if (result := next(subscriber, None)) is None:
                    publisher.kill()
                    daemon_log = daemon.log_path.read_text()
                    raise FewsightError(f"no result within {_RESULT_TIMEOUT_S} s; the daemon's log:\n{daemon_log}")
                on_result(label, result)
                results.append(result)
    return results
