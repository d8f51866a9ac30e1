"""The client that sends frames to a daemon."""

import math
import secrets
import weakref
from collections.abc import Sequence
from pathlib import Path
from time import time as get_unix_time
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fewsight.config.limits import MAX_MESSAGE_BYTES
from fewsight.core.errors import BadFrame, FewsightError
from fewsight.core.typing import UInt8Array
from fewsight.imaging.image import DecodedImage
from fewsight.transport.addresses import DEFAULT_FRAMES_ADDRESS, FrameEndpoint, is_loopback_address
from fewsight.transport.codec import (
    MAX_SESSION,
    check_boxes,
    check_camera_name,
    check_timestamp,
    check_trigger,
    encode_header,
)
from fewsight.transport.curve_auth import load_client_options
from fewsight.transport.live_sender import LiveSender
from fewsight.transport.lossless_sender import LosslessSender

_EXIT_FLUSH_TIMEOUT_S = 2.0
_MAX_PAYLOAD_BYTES = 2 * MAX_MESSAGE_BYTES  # The daemon disconnects the sender of more, which would resend it forever.
_PNG_SIGNATURE = b"\x89PNG"


class Camera:
    """A named sender of frames. Use each instance from one thread.

    On a `sub` source, frames are dropped while the daemon is absent or behind. On a `pull` source none is lost:
    `send` and `close` block instead, and the frames that a restart of the daemon interrupts are resent.

    Args:
        name: The camera's name, of 1 to 256 bytes in UTF-8.
        address: The address of a `sub+bind` source, or the daemon's whole `--frames` value, such as
            `pull+bind:tcp://127.0.0.1:5557`. The camera takes the other side of that socket.
        format: How arrays are sent: `jpeg`, `png`, or `bgr` for raw pixels.
        quality: The JPEG quality, from 0 to 100.
        key: This client's key file from `fewsight keys`.
        trusted_network: Allows a camera without `key` to listen on an address other than loopback.

    Raises:
        FewsightError: An argument is invalid, or the daemon rejects the key.
    """

    def __init__(
        self,
        name: str,
        address: str = DEFAULT_FRAMES_ADDRESS,
        *,
        format: str = "jpeg",
        quality: int = 90,
        key: str | Path | None = None,
        trusted_network: bool = False,
    ) -> None:
        if not isinstance(name, str):
            raise BadFrame(f"a camera name must be a string, not {name!r}")
        check_camera_name(name.encode(errors="surrogatepass"))
        if format not in ("jpeg", "png", "bgr"):
            raise FewsightError(f"format must be jpeg, png or bgr, not {format!r}")
        endpoint = FrameEndpoint.parse(address if "+" in address.partition(":")[0] else f"sub+bind:{address}")
        if endpoint.kind == "imagezmq":
            raise FewsightError("an imagezmq source is for cameras that use imagezmq; send to a sub or pull source")
        if not (endpoint.binds or key or trusted_network or is_loopback_address(endpoint.address)):
            raise FewsightError(
                f"{endpoint.address} is not a loopback address, so any host could read the frames. "
                "Pass a key, or trusted_network=True (--trusted-network)"
            )
        self.name = name
        self.is_lossless = endpoint.is_lossless
        self._format = format
        self._quality = quality
        self._next_seq = 0
        self._session = 1 + secrets.randbelow(MAX_SESSION) if self.is_lossless else None
        self._sender = (LosslessSender if self.is_lossless else LiveSender)(endpoint, load_client_options(key))
        # The finalizer also runs at interpreter exit, which flushes the last frames.
        self._finalizer = weakref.finalize(self, self._sender.close, _EXIT_FLUSH_TIMEOUT_S)

    def wait_for_daemon(self, timeout_s: float) -> bool:
        """Wait until a daemon has subscribed to this camera. Until then, frames to a `sub` source are dropped.

        Args:
            timeout_s: The maximum wait, in seconds.

        Returns:
            Whether the next frame will reach a daemon. Always True for a `pull` source, which queues frames.
        """
        return isinstance(self._sender, LosslessSender) or self._sender.wait_for_daemon(timeout_s)

    def send(
        self,
        image: UInt8Array | bytes,
        *,
        time: float | np.number | None = None,
        boxes: Sequence[Sequence[float]] | NDArray[np.number] | None = None,
        trigger: str | int | np.integer | None = None,
        frozen: bool = False,
    ) -> int:
        """Send one frame. The first call waits briefly for the daemon, so that the first frame is not dropped.

        Args:
            image: A uint8 BGR array of shape (height, width, 3), a greyscale one of shape (height, width), or the
                bytes of a JPEG or PNG file, which are sent unchanged.
            time: The capture time in Unix seconds. The default is the current time.
            boxes: The objects to classify, as [x0, y0, x1, y1] in pixels, shape (box_count, 4).
            trigger: An identifier that the result repeats. A triggered frame has priority and is not dropped, so
                the call waits for a daemon.
            frozen: Whether the sender has found its source frozen, which becomes the camera's status.

        Returns:
            The frame's `seq`, which counts from 0.

        Raises:
            BadFrame: An argument has the wrong type, shape or unit.
            FewsightError: The camera is closed; or the frame is triggered, and no daemon accepted it from a `sub`
                source within 10 s.
        """
        if not self._finalizer.alive:
            raise FewsightError(f"the camera {self.name} is closed")
        if isinstance(self._sender, LiveSender):
            self._sender.wait_for_first_subscription()
        header = {
            "seq": self._next_seq,
            "time": get_unix_time() if time is None else float(check_timestamp(time)),
            "boxes": check_boxes(boxes),
            "trigger": None if trigger is None else check_trigger(trigger),
            "image_frozen": True if frozen else None,
            "resend_session": self._session,
        }
        payload, format_fields = self._encode_image(image)
        if len(payload) > _MAX_PAYLOAD_BYTES:
            raise BadFrame(f"the payload is over the limit of {MAX_MESSAGE_BYTES // 2**20} MiB")
        parts, seq = (self.name.encode(), encode_header(header | format_fields), payload), self._next_seq
        if self.is_lossless:  # The sender keeps the frame even if this call is interrupted.
            self._next_seq += 1
        self._sender.send(parts, needs_daemon=trigger is not None)
        self._next_seq = seq + 1
        return seq

    def close(self) -> None:
        """Flush queued frames and disconnect. On a `pull` source, this blocks until a daemon has read them all."""
        if self.is_lossless and self._finalizer.detach():
            self._sender.close(math.inf)
        self._finalizer()

    def __enter__(self) -> "Camera":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type:  # After an error or Ctrl-C, do not block on a daemon that may have exited.
            self._finalizer()
        self.close()

    def _encode_image(self, image: UInt8Array | bytes) -> tuple[bytes | memoryview, dict[str, Any]]:
        """Return the payload, and the header fields that describe it."""
        if isinstance(image, bytes):
            return image, {"format": "png" if image.startswith(_PNG_SIGNATURE) else "jpeg"}
        decoded = DecodedImage.from_bgr(image)
        if self._format == "bgr":
            # The pixels are copied, because the caller may overwrite its array before they are sent.
            return decoded.pixels.tobytes(), {
                "format": decoded.format,
                "width": decoded.width,
                "height": decoded.height,
            }
        parameters = [cv2.IMWRITE_JPEG_QUALITY, self._quality] if self._format == "jpeg" else []
        is_encoded, payload = cv2.imencode(f".{self._format}", decoded.pixels, parameters)
        if not is_encoded:
            raise BadFrame(f"cannot encode a {decoded.width}x{decoded.height} image as {self._format}")
        return payload.data, {"format": self._format}
