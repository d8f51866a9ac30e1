"""A still scene behind a video encoder, with or without sensor noise."""

from fractions import Fraction

import av
import cv2
import numpy as np

from fewsight.capture.freeze_detector import FreezeDetector
from fewsight.imaging.video import VideoReader

FRAME_RATE = 10


def write_still_video(path, image, noise_level, duration_s, codec="libx264", **options):
    """`noise_level` is the standard deviation of the luma noise, which is new in each frame. 0 is a frozen sensor."""
    height, width = image.shape[:2]
    rng = np.random.default_rng(0)
    planes = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420)
    noise = np.rint(rng.normal(0, noise_level, (2 * height, 2 * width))).astype(np.int16)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, FRAME_RATE, {"preset": "veryfast", "tune": "zerolatency", **options})
        codec_context = stream.codec_context
        codec_context.width, codec_context.height, codec_context.pix_fmt = width, height, "yuv420p"
        codec_context.thread_count = 1
        for index in range(duration_s * FRAME_RATE):
            y, x = rng.integers((height, width))
            luma = cv2.add(planes[:height], noise[y : y + height, x : x + width], dtype=cv2.CV_8U)
            frame = av.VideoFrame.from_ndarray(np.vstack([luma, planes[height:]]), format="yuv420p")
            frame.pts, frame.time_base = index, Fraction(1, FRAME_RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def find_frozen_times(timed_images):
    """Return the times of the (time, image) pairs at which the stream counts as frozen."""
    detector, frozen_times = FreezeDetector(), []
    for time_s, image in timed_images:
        if time_s >= detector.next_sample_time:
            detector.add_image(image, time_s)
        if detector.is_frozen:
            frozen_times.append(time_s)
    return frozen_times


def find_frozen_video_times(path):
    return find_frozen_times(VideoReader(str(path)))
