"""Load servers from separate processes, and turn the results into metrics."""

import dataclasses
import functools
import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import msgpack
import numpy as np
import zmq

import fewsight
from fewsight.bench.load_generator import LoadClient, LoadResult
from fewsight.transport.sockets import create_socket
from harness.benchmark_run import LATENCIES
from harness.processes import WorkerPool
from harness.servers import HOST, LitServeServer

FPS, SERVER_CPU_US, SERVER_CORES, GENERATOR_CPU = "fps", "CPU us/frame", "cores used", "generator % of host"
MEAN_FPS, RESULT_COUNT = "mean fps", "results"

ROUND_WARM_UP_S = 0.2
_CORES_PER_GENERATOR = 4
_WARM_UP_FRAMES_PER_CAMERA = 100  # Fills the query windows, which makes classification more expensive.
_WARM_UP_STEP_S = 0.25
_RESULT_TIMEOUT_S = 30
_PROBE_INTERVAL_MS = 200


class ServerLoad:
    """A contestant: one server, or several copies with separate cameras, under the load of `spec`.

    With `total_fps` the load is open-loop, on the live source. Otherwise it is closed-loop, on the lossless source,
    with `max_in_flight` frames outstanding in total.
    """

    def __init__(self, run, servers, spec, *, total_fps=None, max_in_flight=1, max_warm_up_s=None):
        self._run, self._servers, self._spec = run, servers, spec
        self._total_fps, self._max_in_flight = total_fps, max_in_flight
        self._max_warm_up_s = max_warm_up_s or run.round_s
        self._generators = None
        self._start_cpu_s = self._start_time = 0.0

    def prepare(self):
        """Wait for the servers, start the load generators, and warm up."""
        for server in self._servers:
            server.wait_until_ready(server.is_ready)
        spec = self._spec
        generator_count = max(len(self._servers), min(spec.camera_count, self._run.core_count // _CORES_PER_GENERATOR))
        task_factories = []
        for index, server in zip(range(generator_count), itertools.cycle(self._servers)):
            offset = index * len(spec.payloads) // generator_count
            shard = dataclasses.replace(
                spec,
                payloads=[*spec.payloads[offset:], *spec.payloads[:offset]],
                camera_count=max(1, len(range(index, spec.camera_count, generator_count))),
            )
            task_factories.append(functools.partial(self._create_task, server, shard))
        self._generators = self._run.stack.enter_context(WorkerPool(task_factories))

        result_count, elapsed_s = 0, 0
        while result_count < _WARM_UP_FRAMES_PER_CAMERA * spec.camera_count and elapsed_s < self._max_warm_up_s:
            replies = self._generators.run(_WARM_UP_STEP_S, max_in_flight=self._get_generator_in_flight(), warm_up_s=0)
            result_count += sum(result.total_result_count for result, _ in replies)
            elapsed_s += _WARM_UP_STEP_S

    def measure(self, duration_s):
        self.start(duration_s)
        return self.finish()

    def start(self, duration_s, warm_up_s=ROUND_WARM_UP_S):
        self._start_cpu_s, self._start_time = self._read_server_cpu_seconds(), time.perf_counter()
        self._generators.submit(
            duration_s,
            total_fps=self._total_fps and self._total_fps / len(self._generators),
            max_in_flight=self._get_generator_in_flight(),
            warm_up_s=warm_up_s,
        )

    def finish(self):
        results, generator_cpu_times = zip(*self._generators.collect(), strict=True)
        elapsed_s = time.perf_counter() - self._start_time
        server_cpu_s = self._read_server_cpu_seconds() - self._start_cpu_s
        result_count = sum(result.total_result_count for result in results)
        if self._total_fps:
            for server in self._servers:
                server.wait_until_idle()
        return {
            FPS: sum(result.throughput_fps for result in results),
            MEAN_FPS: sum(result.mean_fps for result in results),
            RESULT_COUNT: result_count,
            LATENCIES: np.concatenate([result.latencies_ms for result in results]),
            SERVER_CPU_US: 1e6 * server_cpu_s / result_count if result_count else math.nan,
            SERVER_CORES: server_cpu_s / elapsed_s,
            GENERATOR_CPU: 100 * sum(generator_cpu_times) / elapsed_s / self._run.core_count,
        }

    def _get_generator_in_flight(self):
        return math.ceil(self._max_in_flight / len(self._generators))

    def _read_server_cpu_seconds(self):
        return sum(server.read_cpu_seconds() for server in self._servers)

    def _create_task(self, server, spec):
        if isinstance(server, LitServeServer):
            run_load = functools.partial(_post_frames, server.port, spec.payloads)
        else:
            endpoint = server.live_endpoint if self._total_fps else server.lossless_endpoint
            run_load = LoadClient(endpoint, server.results_address, spec).run

        def run_timed_load(*arguments, **keywords):
            start_cpu_s = time.process_time()
            return run_load(*arguments, **keywords), time.process_time() - start_cpu_s

        return run_timed_load


def _post_frames(port, jpegs, duration_s, *, max_in_flight, warm_up_s, total_fps=None):
    """The HTTP counterpart of `LoadClient.run`, with one keep-alive connection for each frame in flight."""
    window_start = time.perf_counter() + warm_up_s
    window_end = window_start + duration_s

    def run_client(client_index):
        connection, timestamps = HTTPConnection(HOST, port, timeout=_RESULT_TIMEOUT_S), []
        for jpeg in itertools.islice(itertools.cycle(jpegs), client_index * len(jpegs) // max_in_flight, None):
            if (send_time := time.perf_counter()) >= window_end:
                break
            connection.request("POST", "/predict", jpeg, {"Content-Type": "image/jpeg"})
            response = connection.getresponse()
            body = response.read()
            if response.status != 200:
                raise RuntimeError(f"POST /predict returned {response.status}: {body!r}")
            timestamps.append((send_time, time.perf_counter()))
            if total_fps:
                time.sleep(max(0, send_time + max_in_flight / total_fps - time.perf_counter()))
        connection.close()
        return np.reshape(timestamps, (-1, 2))

    with ThreadPoolExecutor(max_in_flight) as executor:
        send_times, receive_times = np.concatenate(list(executor.map(run_client, range(max_in_flight)))).T
    latencies_s = receive_times - send_times
    return LoadResult.from_timestamps(send_times, receive_times, latencies_s, window_start, duration_s)


def collect_results(server, payloads, *, max_in_flight, camera_fps=None):
    """Send `payloads` from one new camera on the lossless source. Returns the results, and the elapsed seconds."""
    server.wait_until_ready(server.is_ready)
    camera_name = f"camera-{time.monotonic_ns()}"
    with (
        zmq.Context() as context,
        # `fewsight.Subscriber` would wait for an acknowledgement that only the current daemon sends.
        create_socket(context, zmq.SUB, subscribe=b"result/", rcvhwm=0, rcvtimeo=1000 * _RESULT_TIMEOUT_S) as socket,
        fewsight.Camera("probe", server.lossless_endpoint) as probe_camera,
        fewsight.Camera(camera_name, server.lossless_endpoint) as camera,
    ):

        def is_subscribed():
            probe_camera.send(payloads[0])
            return socket.poll(_PROBE_INTERVAL_MS)

        def receive_result():
            while (result := msgpack.unpackb(socket.recv_multipart()[1]))["camera"] != camera_name:
                pass
            return result

        socket.connect(server.results_address)
        server.wait_until_ready(is_subscribed)
        results, start_time = [], time.perf_counter()
        for frame_index, payload in enumerate(payloads):
            if frame_index >= max_in_flight:
                results.append(receive_result())
            camera.send(payload, time=camera_fps and frame_index / camera_fps)
        results += [receive_result() for _ in range(len(payloads) - len(results))]
        return results, time.perf_counter() - start_time
