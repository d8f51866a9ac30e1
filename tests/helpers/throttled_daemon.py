"""A daemon whose throughput is limited on any machine, for tests of overload."""

import contextlib
import runpy
import sys
import time
from unittest import mock

from fewsight.server import subprocess as daemon_subprocess

CORE_COUNT = 2
DECODE_DELAY_S = 0.01


@contextlib.contextmanager
def start_throttled_daemon(*arguments):
    """Like `start_daemon`. Each worker decodes at most 1 / DECODE_DELAY_S frames a second."""
    with (
        mock.patch.object(daemon_subprocess, "FEWSIGHT_COMMAND", (sys.executable, __file__)),
        daemon_subprocess.start_daemon(*arguments) as daemon,
    ):
        yield daemon


def run_throttled_cli():
    from fewsight.pipeline.stages import decode_frames

    def decode_with_delay(tasks, input_size):
        time.sleep(DECODE_DELAY_S * len(tasks))
        return decode_frames(tasks, input_size)

    with (
        mock.patch("fewsight.pipeline.stages.decode_frames", decode_with_delay),
        mock.patch("fewsight.server.service.count_usable_cores", return_value=CORE_COUNT),
    ):
        runpy.run_module("fewsight", run_name="__main__")


if __name__ == "__main__":
    run_throttled_cli()
