import contextlib
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from fewsight.capture.options import CaptureOptions
from fewsight.capture.sources import stream_frames

TIMEOUT_S = 60


@contextlib.contextmanager
def run_process(*command, **options):
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def collect_frames(source, **options):
    """Run `stream_frames` on a thread, as `serve` does, and yield the growing list of frames. It must stop on exit."""
    frames, stop_event = [], threading.Event()

    def collect():
        for frame in stream_frames(str(source), CaptureOptions(**options), stop_event):
            frames.append(frame)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(collect)
        try:
            yield frames
        finally:
            stop_event.set()
            future.result(TIMEOUT_S)
