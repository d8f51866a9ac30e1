"""Child processes that never outlive the benchmark. Linux only."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

STARTUP_TIMEOUT_S = 120  # A cold start compiles Numba kernels.
_TASK_TIMEOUT_S = 240
_POLL_INTERVAL_S = 0.01
_IDLE_INTERVAL_S, _IDLE_MAX_CPU_FRACTION, _IDLE_TIMEOUT_S = 0.1, 0.15, 60
_LOG_TAIL_LINE_COUNT = 3
_PR_SET_PDEATHSIG = 1

_prctl = ctypes.CDLL(None).prctl


def _exit_with_parent():
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def kill_child_processes():
    """Kill all descendants at once, so that they release their GPU contexts in parallel."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class ChildProcess(contextlib.AbstractContextManager):
    """A program in its own process group, which is killed on exit. `cpu_ids` sets its affinity."""

    def __init__(self, command, environment, cpu_ids=None):
        def configure_child():
            _exit_with_parent()
            if cpu_ids:
                os.sched_setaffinity(0, cpu_ids)

        log_descriptor, log_name = tempfile.mkstemp(suffix=".log")
        self.log_path = Path(log_name)
        with os.fdopen(log_descriptor, "wb") as log_file:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
                preexec_fn=configure_child,
            )

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()
        self.log_path.unlink(missing_ok=True)

    def read_log(self):
        return self.log_path.read_text(errors="replace")

    def check_running(self):
        if (status := self.popen.poll()) is not None:
            raise RuntimeError(f"the process exited with status {status}: {self._read_log_tail()}")

    def wait_until_ready(self, is_ready):
        deadline = time.monotonic() + STARTUP_TIMEOUT_S
        while not is_ready():
            self.check_running()
            if time.monotonic() > deadline:
                raise TimeoutError(f"not ready after {STARTUP_TIMEOUT_S} s: {self._read_log_tail()}")
            time.sleep(_POLL_INTERVAL_S)

    def wait_until_idle(self):
        """Wait for a backlog of frames to clear, so that it does not slow the next contestant."""
        deadline = time.monotonic() + _IDLE_TIMEOUT_S
        while self.measure_cpu_fraction(_IDLE_INTERVAL_S) > _IDLE_MAX_CPU_FRACTION:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the process is still busy {_IDLE_TIMEOUT_S} s after the load ended")

    def measure_cpu_fraction(self, duration_s):
        start_cpu_s = self.read_cpu_seconds()
        time.sleep(duration_s)
        return (self.read_cpu_seconds() - start_cpu_s) / duration_s

    def read_cpu_seconds(self):
        """Return the user and system time of all threads, including those of subprocesses."""
        return sum(times.user + times.system for times in (process.cpu_times() for process in self._list_processes()))

    def read_memory_mb(self):
        """Return the current and the peak resident memory, including that of subprocesses."""
        processes = self._list_processes()
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in processes]
        peak_kib = sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses)
        return sum(process.memory_info().rss for process in processes) / 1e6, peak_kib * 1024 / 1e6

    def _read_log_tail(self):
        return "\n".join(self.read_log().splitlines()[-_LOG_TAIL_LINE_COUNT:])

    def _list_processes(self):
        self.check_running()
        process = psutil.Process(self.popen.pid)
        return [process, *process.children(recursive=True)]


class WorkerPool(contextlib.AbstractContextManager):
    """Forked processes, which share the parent's frames without copying them.

    Each worker calls its function in `task_factories` once, and then the task that it returned for each `submit`.
    """

    def __init__(self, task_factories):
        context = multiprocessing.get_context("fork")
        self._connections, self._processes = [], []
        self._is_initialized = False
        for create_task in task_factories:
            connection, worker_connection = context.Pipe()
            process = context.Process(target=_run_worker, args=(create_task, worker_connection), daemon=True)
            process.start()
            worker_connection.close()
            self._connections.append(connection)
            self._processes.append(process)

    def __len__(self):
        return len(self._processes)

    def __exit__(self, *_):
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.kill()
            process.join()
            connection.close()

    def submit(self, *arguments, **keywords):
        """Start the task in every worker at the same time."""
        if not self._is_initialized:
            self._is_initialized = True
            self.collect()
        for connection in self._connections:
            connection.send((arguments, keywords))

    def collect(self):
        """Return the result of each worker."""
        deadline, replies = time.monotonic() + _TASK_TIMEOUT_S, []
        for connection in self._connections:
            if not connection.poll(max(0, deadline - time.monotonic())):
                raise TimeoutError(f"a worker process did not reply within {_TASK_TIMEOUT_S} s")
            replies.append(connection.recv())
        for _, error_message in replies:
            if error_message:
                raise RuntimeError(error_message)
        return [result for result, _ in replies]

    def run(self, *arguments, **keywords):
        self.submit(*arguments, **keywords)
        return self.collect()


def _run_worker(create_task, connection):
    _exit_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its workers.
    try:
        task = create_task()
        connection.send((None, None))
        while True:
            arguments, keywords = connection.recv()
            connection.send((task(*arguments, **keywords), None))
    except Exception as error:
        connection.send((None, f"{type(error).__name__}: {error}"))
