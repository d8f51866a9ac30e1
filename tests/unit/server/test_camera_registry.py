import time
from collections import Counter

from fewsight.config.limits import MAX_CAMERAS
from fewsight.imaging.frame import Frame
from fewsight.server.camera_registry import MAX_SILENT_WINDOWS, CameraRegistry
from tests.helpers.color_model import create_bare_stream


def register_old_frames(registry, names):
    frames = [Frame(name, arrival_time=time.perf_counter() - 60) for name in names]
    return registry.register_frames(frames, [None] * len(frames))


def test_camera_registry_at_limit_evicts_only_silent_cameras():
    registry = CameraRegistry(create_bare_stream)
    cameras = register_old_frames(registry, map(str, range(MAX_CAMERAS)))
    assert all(cameras)
    assert register_old_frames(registry, ["extra"]) == [None]
    for camera in cameras:
        camera.counts.processed += 1
    release_counts = Counter(task.releases_window for task in registry.create_end_tasks("silent"))
    assert release_counts == {False: MAX_CAMERAS, True: MAX_CAMERAS - MAX_SILENT_WINDOWS}
    assert all(register_old_frames(registry, ["extra"]))
    assert len(registry.list_cameras()) == MAX_CAMERAS
    expected_counts = {"received": MAX_CAMERAS + 2, "answered": MAX_CAMERAS, "too many cameras": 1}
    assert registry.compute_total_counts() == expected_counts


def test_camera_registry_camera_with_pending_frame_is_not_ended_as_silent():
    registry = CameraRegistry(create_bare_stream)
    (camera,) = register_old_frames(registry, ["door"])
    assert registry.create_end_tasks("silent") == []
    camera.counts.processed += 1
    assert [task.stream for task in registry.create_end_tasks("silent")] == [camera.stream]
    assert registry.create_end_tasks("stopped") == []
