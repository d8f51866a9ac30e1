"""Generate docs/console.png from a real daemon with three synthetic cameras. Needs Playwright, and `chromium` on PATH.

python benchmarks/console_screenshot.py
"""

import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import expect

import repository_path
from fewsight.demo.synthetic_images import write_gallery
from fewsight.server.subprocess import start_daemon
from tests.helpers.console import create_scene_renderer, launch_chromium, stream_frames

OUTPUT_PATH = repository_path.REPOSITORY_ROOT / "docs" / "console.png"
SCENES = {"shelf": ["gear", "die", "chip", "bolt"], "till": ["chip"], "tray": ["bolt", "gear", "star", "die"]}
KNOWN_OBJECT_COUNT = 8  # The star is unknown.
GRID_REGIONS = {
    f"{row}{column + 1}": {"box": [x + 12, y + 8, x + 308, y + 232]}
    for row, y in (("A", 0), ("B", 240))
    for column, x in enumerate((0, 320))
}
STATISTICS_WARM_UP_MS = 6000  # For the displayed frame rate and latency to converge.


def main():
    rng = np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory() as gallery_directory,
        start_daemon("--gallery", write_gallery(Path(gallery_directory), rng)) as daemon,
        launch_chromium() as browser,
    ):
        page = browser.new_page(viewport={"width": 1200, "height": 812})
        for camera in ("shelf", "tray"):
            page.request.patch(f"{daemon.url}/api/cameras?camera={camera}", data={"regions": GRID_REGIONS})
        renderers = {camera: create_scene_renderer(object_names, rng) for camera, object_names in SCENES.items()}
        with stream_frames(daemon.live_endpoint, renderers):
            page.goto(daemon.url)
            expect(page.locator(".box[data-kind=known]")).to_have_count(KNOWN_OBJECT_COUNT, timeout=60_000)
            page.wait_for_timeout(STATISTICS_WARM_UP_MS)
            screenshot = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    screenshot.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=8).save(OUTPUT_PATH, optimize=True)
    print(f"{OUTPUT_PATH}: {OUTPUT_PATH.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
