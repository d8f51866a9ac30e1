"""Encode test videos with PyAV."""

import av
import cv2
import numpy as np

FRAME_RATE, KEYFRAME_INTERVAL = 25, 10
CODEC_OPTIONS = {"libx264": {"sc_threshold": "0"}, "libx265": {"x265-params": "log-level=0:open-gop=0"}}


def create_moving_frames(count, size=(160, 120)):
    """Return BGR frames of a texture that pans, so that every frame is different and depends on its references."""
    width, height = size
    texture = np.random.default_rng(0).integers(0, 256, (height // 8, width // 8 + count, 3), np.uint8)
    texture = cv2.resize(texture, None, fx=8, fy=8, interpolation=cv2.INTER_CUBIC)
    rng = np.random.default_rng(1)
    return [
        cv2.add(texture[:, 3 * index : 3 * index + width], rng.integers(0, 40, (height, width, 3), np.uint8))
        for index in range(count)
    ]


def write_video(path, frames, codec="libx264", *, pixel_format="yuv420p", container_format=None, options=(), **tags):
    """`frames` are BGR arrays or av.VideoFrames. `tags` are attributes of the codec context, such as `colorspace`."""
    frames = [
        av.VideoFrame.from_ndarray(frame, "bgr24") if isinstance(frame, np.ndarray) else frame for frame in frames
    ]
    codec_options = {"g": str(KEYFRAME_INTERVAL), **CODEC_OPTIONS.get(codec, {}), **dict(options)}
    container_options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", container_format, container_options=container_options) as container:
        stream = container.add_stream(codec, FRAME_RATE, options=codec_options)
        tags |= {"width": frames[0].width, "height": frames[0].height, "pix_fmt": pixel_format, "thread_count": 1}
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path
