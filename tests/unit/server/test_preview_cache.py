from concurrent.futures import ThreadPoolExecutor

import pytest

from fewsight.imaging.frame import Frame
from fewsight.server.preview_cache import PreviewCache


@pytest.mark.usefixtures("racing_threads")
def test_preview_cache_during_replacement_always_has_latest_frame():
    cache, previews = PreviewCache(), [(Frame("live", b"x"), "full_image", [])]
    cache.add_frames(previews)
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(lambda: [cache.add_frames(previews) for _ in range(30_000)])
        while not writer.done():
            assert cache.serve_latest_frame("live")
        writer.result()


def test_preview_cache_served_frame_outlives_newer_frames():
    cache, frames = PreviewCache(), [Frame("live", seq=seq) for seq in range(2)]
    cache.add_frames([(frames[0], "full_image", [])])
    served_id = cache.serve_latest_frame("live").id
    cache.add_frames([(frames[1], "full_image", [])])
    assert [cache.get_served_frame(served_id).frame, cache.serve_latest_frame("live").frame] == frames
