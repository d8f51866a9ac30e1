"""Run code in another local time zone."""

import contextlib
import time

import pytest


@contextlib.contextmanager
def use_time_zone(name):
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", name)
            time.tzset()
            yield
    finally:
        time.tzset()
