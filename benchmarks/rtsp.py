"""Compare the CPU time of `serve` on 1080p H.264 RTSP cameras with that of decoding the same streams alone.

python benchmarks/rtsp.py [--cameras 16] [--fps 5] [--seconds 20] [--rounds 2] [--device cpu] [--clip FILE]

It needs mediamtx and ffmpeg on PATH. The default clip has 25 frames a second at 4 Mbit/s, and pans constantly, so that
the change gate skips no frame. The CPU time of mediamtx and ffmpeg is not counted.
"""

import argparse
import contextlib
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import av
import cv2
import numpy as np
import psutil

from fewsight import Subscriber
from fewsight.demo.synthetic_images import render_object, write_gallery
from fewsight.server.subprocess import reserve_ports, start_daemon

CLIP_SIZE, CLIP_FRAME_RATE, CLIP_SECONDS, CLIP_BIT_RATE = (1920, 1080), 25, 4, "4M"
KEYFRAME_INTERVAL = 50
PAN_PIXELS_PER_FRAME = 8
WARMUP_S = 6
STARTUP_TIMEOUT_S = 30
MEDIAMTX_CONFIG = """
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: false
hls: false
webrtc: false
srt: false
paths: {{camera: {{}}}}
"""


def write_clip(directory):
    """Encode a pan across the demo's objects with sensor noise, as a camera would: High profile, no B-frames."""
    rng, (width, height) = np.random.default_rng(0), CLIP_SIZE
    cv2.imwrite(
        str(directory / "scene.png"), np.hstack([render_object(label, rng, CLIP_SIZE) for label in ("gear", "chip")])
    )
    command = ["ffmpeg", "-v", "error", "-loop", "1", "-framerate", CLIP_FRAME_RATE, "-i", directory / "scene.png"]
    command += [
        "-t",
        CLIP_SECONDS,
        "-vf",
        f"crop={width}:{height}:n*{PAN_PIXELS_PER_FRAME}:0,format=yuv420p,noise=alls=6:allf=t",
    ]
    command += ["-c:v", "libx264", "-preset", "veryfast", "-bf", 0, "-g", KEYFRAME_INTERVAL]
    command += ["-b:v", CLIP_BIT_RATE, "-maxrate", CLIP_BIT_RATE, "-bufsize", CLIP_BIT_RATE, directory / "clip.mp4"]
    subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, check=True)
    return directory / "clip.mp4"


@contextlib.contextmanager
def serve_clip(directory, clip):
    """Stream `clip` in a loop through mediamtx, and yield its URL."""
    (port,) = reserve_ports(1)
    url, log_path = f"rtsp://127.0.0.1:{port}/camera", directory / "mediamtx.log"
    (directory / "mediamtx.yml").write_text(MEDIAMTX_CONFIG.format(port=port))
    publisher = ["ffmpeg", "-v", "error", "-re", "-stream_loop", "-1", "-i", clip.resolve(), "-an", "-c", "copy"]
    publisher += ["-f", "rtsp", "-rtsp_transport", "tcp", url]
    with contextlib.ExitStack() as stack:
        log_file = stack.enter_context(log_path.open("w"))
        for command, ready_text in ((["mediamtx", "mediamtx.yml"], "listener opened"), (publisher, "is publishing")):
            process = subprocess.Popen(command, cwd=directory, stdin=subprocess.DEVNULL, stdout=log_file)
            stack.enter_context(process)
            stack.callback(process.kill)
            deadline = time.monotonic() + STARTUP_TIMEOUT_S
            while ready_text not in log_path.read_text():
                if time.monotonic() > deadline:
                    sys.exit(f"{command[0]} did not start:\n{log_path.read_text()}")
                time.sleep(0.05)
        yield url


def decode_streams(url, frame_counts):
    """The baseline: one thread for each camera, which decodes every frame in software and discards it."""

    def decode_stream(camera_index):
        with av.open(url, options={"rtsp_transport": "tcp"}) as container:
            container.streams.video[0].codec_context.thread_count = 1
            for _ in container.decode(video=0):
                frame_counts[camera_index] += 1

    for index in range(len(frame_counts)):
        threading.Thread(target=decode_stream, args=(index,)).start()


def measure_process(pid, get_frame_count, duration_s):
    """Return cores used, frames a second and resident megabytes, after a warm-up."""
    process = psutil.Process(pid)

    def read_counters():
        processes = [process, *process.children(recursive=True)]
        cpu_s = sum(times.user + times.system for times in (member.cpu_times() for member in processes))
        return np.array([time.monotonic(), cpu_s, get_frame_count()])

    time.sleep(WARMUP_S)
    start_counters = read_counters()
    time.sleep(duration_s)
    elapsed_s, cpu_s, frame_count = read_counters() - start_counters
    return cpu_s / elapsed_s, frame_count / elapsed_s, process.memory_info().rss / 1e6


def measure_decoding(url, options):
    context = multiprocessing.get_context("spawn")
    frame_counts = context.RawArray("q", options.cameras)
    process = context.Process(target=decode_streams, args=(url, frame_counts))
    process.start()
    try:
        return measure_process(process.pid, lambda: sum(frame_counts), options.seconds)
    finally:
        process.kill()
        process.join()


def measure_serve(url, directory, options):
    config_path = directory / "fewsight.toml"
    sections = (f'[cameras.camera{index}]\nsource = "{url}"\nfps = {options.fps}\n' for index in range(options.cameras))
    config_path.write_text("".join(sections))
    result_count, stop_event = 0, threading.Event()

    def count_results(address):
        nonlocal result_count
        with Subscriber(address, timeout=0.5) as messages:
            while not stop_event.is_set():
                result_count += "objects" in next(messages, {})

    arguments = ["--gallery", directory / "gallery", "--config", config_path, "--device", options.device]
    with start_daemon(*arguments) as daemon:
        counter = threading.Thread(target=count_results, args=(daemon.results_address,))
        counter.start()
        try:
            return measure_process(daemon.process.pid, lambda: result_count, options.seconds)
        finally:
            stop_event.set()
            counter.join()
            log = daemon.log_path.read_text()
            counts = [log.count(text) for text in ("on the GPU", "skipped corrupt frames", "lost the camera")]
            print("serve: {} GPU decoders, {} warnings of corrupt frames, {} outages".format(*counts), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cameras", type=int, default=16)
    parser.add_argument("--fps", type=float, default=5, help="frames a second that serve uses from each camera")
    parser.add_argument("--seconds", type=float, default=20, help="duration of each measurement")
    parser.add_argument("--rounds", type=int, default=2, help="the two cases alternate, and medians are reported")
    parser.add_argument("--device", default="cpu", help="passed to serve")
    parser.add_argument("--clip", type=Path, help="an H.264 or H.265 file to stream instead of the generated one")
    options = parser.parse_args()
    if not (shutil.which("mediamtx") and shutil.which("ffmpeg")):
        sys.exit("mediamtx and ffmpeg must be on PATH; conda-forge has both")

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_gallery(directory / "gallery", np.random.default_rng(0))
        clip = options.clip or write_clip(directory)
        with av.open(str(clip)) as container:
            frame_rate = float(container.streams.video[0].average_rate)
        with serve_clip(directory, clip) as url:
            rounds = [
                (measure_decoding(url, options), measure_serve(url, directory, options)) for _ in range(options.rounds)
            ]

    print(f"\n{options.cameras} cameras")
    print("| | Cores used | Frames a second | Expected | Memory, MB |\n|---|---|---|---|---|")
    cases = {"Decoding alone": frame_rate, "serve": min(options.fps, frame_rate)}
    for (name, rate), (cores, actual_rate, megabytes) in zip(cases.items(), np.median(rounds, axis=0), strict=True):
        print(f"| {name} | {cores:.3f} | {actual_rate:.1f} | {rate * options.cameras:g} | {megabytes:.0f} |")
    ratio = statistics.median(serve[0] / decoding[0] for decoding, serve in rounds)
    print(f"\nserve uses {ratio:.2f}x the CPU time of decoding alone. The ratio is valid only if both rows keep up.")


if __name__ == "__main__":
    main()
