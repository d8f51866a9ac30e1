"""A browser for the web console, and synthetic cameras for it to display."""

import shutil
from contextlib import ExitStack, contextmanager

import numpy as np
from playwright.sync_api import sync_playwright

import fewsight
from fewsight.demo.synthetic_images import render_object
from tests.helpers.peers import run_periodically

_DISABLED_NETWORK_FEATURES = ("background-networking", "component-update", "sync", "quic")
_FLICKER_LEVELS = 5


@contextmanager
def launch_chromium():
    """Yield a Playwright browser that runs the `chromium` on PATH."""
    flags = [*(f"--disable-{feature}" for feature in _DISABLED_NETWORK_FEATURES), "--no-first-run"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@contextmanager
def stream_frames(endpoint, renderers, interval_s=0.1):
    """Send frames in the background. `renderers` maps a camera name to a function that returns its next image."""
    with ExitStack() as stack:
        cameras = {name: stack.enter_context(fewsight.Camera(name, endpoint)) for name in renderers}

        def send_frames():
            for name, camera in cameras.items():
                camera.send(renderers[name]())

        with run_periodically(send_frames, interval_s):
            yield


def create_scene_renderer(object_names, rng):
    """Return a function that renders one object, or four in a 2x2 grid.

    The brightness flickers, because the daemon reports a camera with identical frames as frozen.
    """
    if len(object_names) == 1:
        image = render_object(object_names[0], rng, (640, 480))
    else:
        tiles = [render_object(name, rng) for name in object_names]
        image = np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])
    return lambda: image.clip(0, 255 - _FLICKER_LEVELS) + np.uint8(rng.integers(_FLICKER_LEVELS))
