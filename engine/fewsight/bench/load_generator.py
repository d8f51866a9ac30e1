"""Send frames to a server and time their results. Only the wire protocol is used, so any server can be measured."""

import itertools
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import zmq
from numpy.typing import NDArray

from fewsight.core.errors import FewsightError
from fewsight.transport.addresses import FrameEndpoint
from fewsight.transport.sockets import attach_socket, create_socket

DEFAULT_WARM_UP_S = 0.7
DEFAULT_MAX_IN_FLIGHT = 16

_CONNECT_TIMEOUT_S = 60
_PROBE_INTERVAL_MS = 200
# A live source may drop frames, whose results never arrive. A lossless one is only slow.
_LIVE_DRAIN_TIMEOUT_S, _LOSSLESS_DRAIN_TIMEOUT_S = 1.0, 10.0
_TIMER_TOLERANCE_S = 0.002  # ZeroMQ timeouts have a resolution of 1 ms.
_MAX_RECEIVE_WAIT_S = 0.05
# Plain integers avoid the cost of pyzmq's enums on every call.
_SNDMORE, _RCVTIMEO = int(zmq.SNDMORE), int(zmq.RCVTIMEO)


@dataclass(frozen=True)
class LoadSpec:
    """The frames to send. Each camera cycles through `payloads`, from its own offset."""

    payloads: Sequence[bytes]
    camera_count: int = 1
    header: Mapping[str, Any] = field(default_factory=lambda: {"format": "jpeg"})
    camera_fps: float = 25  # Sets the frames' timestamps, whatever the rate at which they are sent.
    is_triggered: bool = False


@dataclass(frozen=True)
class LoadResult:
    """The measurements of one run.

    Attributes:
        offered_fps: Frames sent per second, after the warm-up.
        throughput_fps: Results received per second, after the warm-up and until sending stopped.
        mean_fps: Results per second from the first frame to the last result. It suits runs of only a few frames.
        latencies_ms: From send to result, for each result after the warm-up.
        total_result_count: Includes the warm-up.
    """

    offered_fps: float
    throughput_fps: float
    mean_fps: float
    latencies_ms: NDArray[np.float64]
    total_result_count: int

    @classmethod
    def from_timestamps(
        cls,
        send_times: NDArray[np.float64],
        receive_times: NDArray[np.float64],
        latencies_s: NDArray[np.float64],
        window_start: float,
        duration_s: float,
    ) -> "LoadResult":
        """`latencies_s` is aligned with `receive_times`. Results after the window count only for the latency."""
        is_after_warm_up = receive_times >= window_start
        return cls(
            offered_fps=int(np.sum(send_times >= window_start)) / duration_s,
            throughput_fps=int(np.sum(is_after_warm_up & (receive_times < window_start + duration_s))) / duration_s,
            mean_fps=len(receive_times) / float(receive_times.max() - send_times.min()) if len(receive_times) else 0.0,
            latencies_ms=1000 * latencies_s[is_after_warm_up],
            total_result_count=len(receive_times),
        )

    @property
    def p50_ms(self) -> float:
        return self._compute_percentile(50)

    @property
    def p99_ms(self) -> float:
        return self._compute_percentile(99)

    def _compute_percentile(self, percent: float) -> float:
        return float(np.percentile(self.latencies_ms, percent)) if len(self.latencies_ms) else math.inf


class _ResultMessage(msgspec.Struct):
    """The decoder skips a result's other fields without creating Python objects."""

    seq: int = -1
    error: str | None = None


class LoadClient:
    """Simulated cameras and a subscriber to their results. The cameras' streams continue from one run to the next."""

    _instance_ids = itertools.count()

    def __init__(self, endpoint: str, results_address: str, spec: LoadSpec) -> None:
        """Connect to the server's `--frames` and `--results` addresses, and wait for a first result."""
        frame_endpoint = FrameEndpoint.parse(endpoint)
        name_prefix = f"load-{os.getpid()}-{next(self._instance_ids)}-"  # Excludes other clients' results.
        self._spec = spec
        self._camera_names = [zmq.Frame(f"{name_prefix}{index}".encode()) for index in range(spec.camera_count)]
        self._payloads = [zmq.Frame(payload, copy=False) for payload in spec.payloads]
        self._header = dict(spec.header)
        self._encode_header = msgspec.msgpack.Encoder().encode
        self._decode_result = msgspec.msgpack.Decoder(_ResultMessage).decode
        self._next_sequence = 0
        self._receive_timeout_ms = -1
        is_lossless = frame_endpoint.is_lossless
        self._drain_timeout_s = _LOSSLESS_DRAIN_TIMEOUT_S if is_lossless or spec.is_triggered else _LIVE_DRAIN_TIMEOUT_S

        self._context = zmq.Context()
        try:
            self._frame_socket = create_socket(
                self._context, zmq.PUSH if is_lossless else zmq.PUB, sndtimeo=1000 * _CONNECT_TIMEOUT_S
            )
            attach_socket(self._frame_socket, frame_endpoint.address, bind=not frame_endpoint.binds)
            topic = f"result/{name_prefix}".encode()
            self._result_socket = create_socket(self._context, zmq.SUB, subscribe=topic, rcvhwm=0)
            attach_socket(self._result_socket, results_address, bind=False)
            self._wait_for_server(endpoint)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._context.destroy(linger=0)

    def run(
        self,
        duration_s: float,
        *,
        total_fps: float | None = None,
        max_in_flight: int = DEFAULT_MAX_IN_FLIGHT,
        warm_up_s: float = DEFAULT_WARM_UP_S,
    ) -> LoadResult:
        """Send frames for `warm_up_s + duration_s`, then wait for the outstanding results.

        With `total_fps` the load is open-loop, and latency counts from each frame's scheduled time, so that a stalled
        sender hides no delay. Without it the load is closed-loop, with `max_in_flight` frames outstanding.
        """
        first_sequence = self._next_sequence
        start_time = time.perf_counter()
        window_start, window_end = start_time + warm_up_s, start_time + warm_up_s + duration_s
        send_times: list[float] = []
        receive_times: list[float] = []
        frame_indices: list[int] = []

        def receive_result(timeout_s: float) -> bool:
            sequence = self._receive_sequence(timeout_s)
            if sequence is not None and sequence >= first_sequence:  # Otherwise it is late, from an earlier run.
                receive_times.append(time.perf_counter())
                frame_indices.append(sequence - first_sequence)
            return sequence is not None

        while (now := time.perf_counter()) < window_end:
            if total_fps:
                due_time = start_time + len(send_times) / total_fps
            else:
                due_time = now if len(send_times) - len(receive_times) < max_in_flight else window_end
            if due_time > now:
                receive_result(min(due_time - now, _MAX_RECEIVE_WAIT_S))
                continue
            send_times.append(due_time if now - due_time > _TIMER_TOLERANCE_S else now)
            self._send_frame()
        while len(receive_times) < len(send_times) and receive_result(self._drain_timeout_s):
            pass

        sent, received = np.array(send_times), np.array(receive_times)
        return LoadResult.from_timestamps(sent, received, received - sent[frame_indices], window_start, duration_s)

    def _wait_for_server(self, endpoint: str) -> None:
        """Send probe frames, because PUB sockets drop messages until the subscriptions have arrived."""
        deadline = time.monotonic() + _CONNECT_TIMEOUT_S
        while time.monotonic() < deadline:
            self._send_frame()
            if self._result_socket.poll(_PROBE_INTERVAL_MS):
                return
        raise FewsightError(f"the server at {endpoint} sent no result within {_CONNECT_TIMEOUT_S} s")

    def _send_frame(self) -> None:
        spec, header, sequence = self._spec, self._header, self._next_sequence
        self._next_sequence += 1
        frame_index, camera_index = divmod(sequence, spec.camera_count)
        payload_offset = camera_index * len(self._payloads) // spec.camera_count
        header["seq"], header["time"] = sequence, frame_index / spec.camera_fps
        if spec.is_triggered:
            header["trigger"] = sequence
        self._frame_socket.send(self._camera_names[camera_index], _SNDMORE, copy=False)
        self._frame_socket.send(self._encode_header(header), _SNDMORE)
        self._frame_socket.send(self._payloads[(frame_index + payload_offset) % len(self._payloads)], copy=False)

    def _receive_sequence(self, timeout_s: float) -> int | None:
        """Return the sequence number of the next result, or None after `timeout_s`."""
        timeout_ms = math.ceil(1000 * timeout_s)
        if timeout_ms != self._receive_timeout_ms:  # A receive timeout costs less than a poll for each message.
            self._result_socket.setsockopt(_RCVTIMEO, timeout_ms)
            self._receive_timeout_ms = timeout_ms
        try:
            self._result_socket.recv()  # The topic.
        except zmq.Again:
            return None
        result = self._decode_result(self._result_socket.recv())
        if result.error is not None:
            raise FewsightError(f"the server rejected a frame: {result.error}")
        return result.seq


def measure_load(
    endpoint: str,
    results_address: str,
    spec: LoadSpec,
    duration_s: float,
    *,
    total_fps: float | None = None,
    max_in_flight: int = DEFAULT_MAX_IN_FLIGHT,
) -> LoadResult:
    """Run one load from new cameras. See `LoadClient.run`."""
    with closing(LoadClient(endpoint, results_address, spec)) as client:
        return client.run(duration_s, total_fps=total_fps, max_in_flight=max_in_flight)
