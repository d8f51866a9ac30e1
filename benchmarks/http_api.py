"""Upload latency, and the throughput that the console and stalled clients cost. See docs/http.md.

python benchmarks/http_api.py [uploads] [console]
"""

import contextlib
import socket
import sys
import time

import numpy as np

import repository_path  # noqa: F401
from fewsight.bench.load_generator import LoadSpec
from fewsight.cli.output import print_table
from fewsight.server.subprocess import start_daemon
from frames import FRAME_SIZES, create_grocery_gallery, encode_distinct_frames, encode_frame, load_distinct_images
from harness.background_load import run_background_load
from tests.helpers.peers import create_http_client

UPLOAD_SIZES = {**FRAME_SIZES, "12 MP": (4000, 3000)}
UPLOAD_COUNT = 40

CAMERA_COUNT, OVERLOAD_FPS = 4, 600
ROUND_COUNT, ROUND_S = 7, 3
WARM_UP_S, CLIENT_RAMP_UP_S = 0.5, 2
MIN_TCP_SEGMENT_BYTES = 536


def measure_uploads():
    rows = []
    with start_daemon("--gallery", create_grocery_gallery()) as daemon, create_http_client(daemon) as client:
        for size_name, size in UPLOAD_SIZES.items():
            jpegs = [encode_frame(image) for image in load_distinct_images(size, UPLOAD_COUNT)]
            responses = [client.post("/api/identify", files={"photo": jpeg}).raise_for_status() for jpeg in jpegs]
            p50_ms = np.median([1000 * response.elapsed.total_seconds() for response in responses])
            rows.append((size_name, f"{p50_ms:.1f}"))
    print_table("POST /api/identify", ("", "p50 ms"), rows)


def measure_daemon_fps(daemon, sleep=time.sleep):
    sleep(WARM_UP_S)
    start_count, start_time = daemon.get_status()["frames"]["answered"], time.perf_counter()
    sleep(ROUND_S)
    return (daemon.get_status()["frames"]["answered"] - start_count) / (time.perf_counter() - start_time)


def measure_fps_with_console(daemon, browser):
    preview_urls = []
    with contextlib.closing(browser.new_page(viewport={"width": 1280, "height": 1000})) as page:
        page.on("requestfinished", lambda request: "/api/views" in request.url and preview_urls.append(request.url))
        page.goto(daemon.url)
        page.wait_for_timeout(1000 * CLIENT_RAMP_UP_S)
        # Playwright dispatches events only during its own calls.
        fps = measure_daemon_fps(daemon, lambda duration_s: page.wait_for_timeout(1000 * duration_s))
    assert preview_urls[-1].count("camera=") == CAMERA_COUNT, f"the console does not show {CAMERA_COUNT} cameras"
    return fps


def measure_fps_with_stalled_clients(daemon, camera_name):
    """Request an event stream and a large preview, and read neither response."""
    with contextlib.ExitStack() as stack:
        for path in ("/api/stream?results=true", f"/api/views?side=1920&camera={camera_name}"):
            client_socket = stack.enter_context(socket.socket())
            # Loopback's default buffers hold megabytes, so the daemon would not block within one round.
            client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, MIN_TCP_SEGMENT_BYTES)
            client_socket.connect(("127.0.0.1", daemon.http_port))
            client_socket.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        time.sleep(CLIENT_RAMP_UP_S)
        return measure_daemon_fps(daemon)


def measure_console():
    from tests.helpers.console import launch_chromium  # Only this case needs Playwright.

    rows = []
    for size_name, size in FRAME_SIZES.items():
        with (
            start_daemon("--gallery", create_grocery_gallery()) as daemon,
            run_background_load(daemon, LoadSpec(encode_distinct_frames(size), CAMERA_COUNT), OVERLOAD_FPS),
            create_http_client(daemon) as client,
            launch_chromium() as browser,
        ):
            camera_name = next(iter(client.get("/api/cameras").json()))
            reference_fps, client_fps = [measure_daemon_fps(daemon)], []
            for _ in range(ROUND_COUNT):
                client_fps.append(measure_fps_with_console(daemon, browser))
                reference_fps.append(measure_daemon_fps(daemon))
                client_fps.append(measure_fps_with_stalled_clients(daemon, camera_name))
                reference_fps.append(measure_daemon_fps(daemon))
        # Dividing by the mean of the reference runs before and after cancels drift of the host's speed.
        ratios = 2 * np.array(client_fps) / np.add(reference_fps[:-1], reference_fps[1:])
        median_ratios = np.median(ratios.reshape(ROUND_COUNT, 2), axis=0)
        rows.append((size_name, f"{np.median(reference_fps):.0f}", *(f"{ratio:.0%}" for ratio in median_ratios)))
    title = f"{CAMERA_COUNT} cameras, with Chromium on the same cores"
    print_table(title, ("", "fps", "console open", "stalled clients"), rows)


CASES = {"uploads": measure_uploads, "console": measure_console}

if __name__ == "__main__":
    for case_name in sys.argv[1:] or CASES:
        CASES[case_name]()
