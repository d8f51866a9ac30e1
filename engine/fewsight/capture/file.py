"""Play video and image files as a camera stream."""

import itertools
import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from fewsight.capture.reader import CapturedFrame
from fewsight.core.errors import BadFrame, FewsightError
from fewsight.imaging.file_discovery import is_image_file, is_video_file, walk_files
from fewsight.imaging.image import DecodedImage
from fewsight.imaging.io import read_bytes, read_image
from fewsight.imaging.video import VideoReader

_DEFAULT_IMAGES_PER_S = 2.0
_MAX_LATENESS_S = 0.5
_WIRE_FORMAT_SUFFIXES = (".jpg", ".jpeg", ".png")  # Passed on without decoding.

log = logging.getLogger(__name__)


class FileSource:
    """A video, an image or a directory of them, played at `fps` or else at the rate of each file."""

    def __init__(self, source: str, fps: float | None, *, loop: bool) -> None:
        self._source, self._fps, self._loop = source, fps, loop
        self._reported_paths: set[str] = set()

    def stream_unpaced(self) -> Iterator[CapturedFrame]:
        """Yield each frame as soon as it is read, with the Unix time that it would have in real-time playback."""
        start_time = time.time()
        return ((start_time + offset_s, image) for offset_s, image in self._read_timeline())

    def stream_paced(self, stop_event: threading.Event) -> Iterator[CapturedFrame]:
        """Yield each frame when it is due, with its Unix time."""
        start_time = time.monotonic()
        for offset_s, image in self._read_timeline():
            lateness_s = time.monotonic() - start_time - offset_s
            if stop_event.wait(max(0, -lateness_s)):
                return
            if lateness_s > _MAX_LATENESS_S:  # Shift the schedule: catching up would send a burst of stale frames.
                start_time += lateness_s
            yield time.time() - (time.monotonic() - start_time - offset_s), image

    def _read_timeline(self) -> Iterator[tuple[float, DecodedImage | bytes]]:
        """Yield each frame with its offset in seconds from the start of playback."""
        offset_s = 0.0
        for _ in itertools.count() if self._loop else range(1):
            loop_start_s = offset_s
            for path in self._list_files():
                file_start_s = offset_s
                for time_s, frame_rate, image in self._read_file(path):
                    offset_s = offset_s if self._fps else file_start_s + time_s
                    yield offset_s, image
                    offset_s += 1 / (self._fps or frame_rate)
            if offset_s == loop_start_s:
                raise FewsightError(f"found no readable image or video at {self._source}")

    def _read_file(self, path: str) -> Iterator[tuple[float, float, DecodedImage | bytes]]:
        """Yield each frame with its time in the file and the file's frame rate."""
        try:
            if is_video_file(path):
                video = VideoReader(path)
                yield from ((time_s, video.frame_rate, image) for time_s, image in video)
                if video.damage:
                    self._warn_once(path, f"{path}: {video.damage}")
            else:
                is_wire_format = Path(path).suffix.lower() in _WIRE_FORMAT_SUFFIXES
                yield 0.0, _DEFAULT_IMAGES_PER_S, read_bytes(path) if is_wire_format else read_image(path)
        except BadFrame as error:
            self._warn_once(path, f"skipped {path}: {error}")

    def _warn_once(self, path: str, message: str) -> None:
        if path not in self._reported_paths:
            log.warning("%s", message)
        self._reported_paths.add(path)

    def _list_files(self) -> list[str]:
        if Path(self._source).is_dir():
            return [path for path in walk_files(self._source) if is_image_file(path) or is_video_file(path)]
        if not Path(self._source).exists():
            # It may be a URL that lacks its scheme, so the text before an @ may be a password.
            location = self._source.rpartition("@")[2]
            raise FewsightError(f"no camera, file or directory at {'...@' * (location != self._source)}{location}")
        return [self._source]
