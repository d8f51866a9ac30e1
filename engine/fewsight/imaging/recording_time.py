"""When a video file was recorded."""

import os
from contextlib import suppress
from datetime import datetime

import av

from fewsight.imaging.video_decoder import open_container

_MIN_CREATION_TIME = 1e9  # 2001. A camera whose clock was never set writes 1904, 1970 or 2000.


def read_start_time(path: str) -> float:
    """Return the Unix time of a video's first frame: its `creation_time` tag, or else mtime minus its duration.

    Raises OSError if the file does not exist.
    """
    duration_s = 0.0
    with (
        suppress(av.FFmpegError),
        open_container(f"file:{os.path.abspath(path)}", {"protocol_whitelist": "file"}) as video,
    ):
        duration_s = (video.duration or 0) / av.time_base
        with suppress(KeyError, ValueError, OverflowError):
            # Before Python 3.11, `fromisoformat` does not accept "Z".
            start_time = datetime.fromisoformat(video.metadata["creation_time"].replace("Z", "+00:00")).timestamp()
            if start_time > _MIN_CREATION_TIME:
                return start_time
    return os.stat(path).st_mtime - duration_s
