"""The `publish` command."""

import logging
import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from fewsight.capture.options import CaptureOptions
from fewsight.cli.options import parse_size
from fewsight.cli.process import handle_stop_signals
from fewsight.transport.addresses import DEFAULT_FRAMES_ADDRESS

_USB_PANEL, _ACCESS_PANEL = "For a USB camera", "For a daemon on another host"
_DAEMON_TIMEOUT_S = 2

log = logging.getLogger(__name__)


def publish(
    source: Annotated[
        str, typer.Argument(help="A webcam's number or device, a URL, a video, an image or a directory.")
    ],
    camera: Annotated[str, typer.Option("--camera", help="The camera name in results.")],
    to: Annotated[
        str, typer.Option("--to", help="The daemon's address, or its whole --frames value.")
    ] = DEFAULT_FRAMES_ADDRESS,
    fps: Annotated[
        float | None, typer.Option("--fps", min=0.001, max=10_000, help="Frames a second.", show_default="the source's")
    ] = None,
    loop: Annotated[bool, typer.Option("--loop", help="Play files in a loop.")] = False,
    format: Annotated[
        Literal["jpeg", "png", "bgr"],
        typer.Option("--format", help="For video. JPEG, PNG and MJPEG are sent unchanged."),
    ] = "jpeg",
    quality: Annotated[int, typer.Option("--quality", min=1, max=100, help="The JPEG quality.")] = 90,
    size: Annotated[
        str | None, typer.Option("--size", help="WIDTHxHEIGHT, such as 1280x720.", rich_help_panel=_USB_PANEL)
    ] = None,
    exposure: Annotated[
        float | None,
        typer.Option(
            "--exposure",
            min=0.1,
            max=10_000,
            help="Lock the exposure at this many milliseconds.",
            rich_help_panel=_USB_PANEL,
        ),
    ] = None,
    key: Annotated[
        Path | None, typer.Option("--key", help="A key file from `fewsight keys`.", rich_help_panel=_ACCESS_PANEL)
    ] = None,
    trusted_network: Annotated[
        bool, typer.Option("--trusted-network", help="Connect without a key.", rich_help_panel=_ACCESS_PANEL)
    ] = False,
) -> None:
    """Send frames to a daemon."""
    options = CaptureOptions(parse_size(size, "--size") if size else None, fps, exposure)
    with handle_stop_signals():
        from fewsight.capture.freeze_detector import FreezeDetector
        from fewsight.capture.sources import stream_frames_to_publish
        from fewsight.transport.camera import Camera

        with Camera(camera, to, format=format, quality=quality, key=key, trusted_network=trusted_network) as sender:
            if not sender.wait_for_daemon(_DAEMON_TIMEOUT_S):
                log.warning("no daemon at %s yet; frames are lost until `fewsight serve` runs there", to)
            sent_count, is_paced = 0, bool(fps) or not sender.is_lossless
            freeze_detector = FreezeDetector()  # Encoding the frames again hides part of the evidence from the daemon.
            for timestamp, image in stream_frames_to_publish(source, options, loop=loop, paced=is_paced):
                if isinstance(image, bytes):
                    sender.send(image, time=timestamp)
                else:
                    if (now := time.monotonic() if is_paced else timestamp) >= freeze_detector.next_sample_time:
                        freeze_detector.add_image(image, now)
                    sender.send(image.to_bgr(), time=timestamp, frozen=freeze_detector.is_frozen)
                sent_count += 1
        log.info("sent %d frames", sent_count)
