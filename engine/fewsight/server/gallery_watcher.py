"""Reload a running daemon's gallery when its directory changes."""

import logging
import threading
import time

from fewsight.core.errors import FewsightError
from fewsight.pipeline.classifier_registry import ClassifierRegistry

_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.5, 3.0
_CPU_BUDGET = 0.005  # Of one core, so that a gallery of many thousands of images is polled less often.

log = logging.getLogger(__name__)


def watch_gallery(classifiers: ClassifierRegistry, stop_event: threading.Event) -> None:
    """It polls, because file notifications do not cross network mounts."""
    interval_s = _MIN_INTERVAL_S
    while not stop_event.wait(interval_s):
        start_cpu_s, previous_error = time.thread_time(), classifiers.load_error
        try:
            if classifiers.reload_if_changed():
                image_count = sum(map(len, classifiers.get_gallery().paths.values()))
                log.info("the gallery changed, and now has %d images", image_count)
            else:
                cpu_s = time.thread_time() - start_cpu_s
                interval_s = min(max(_MIN_INTERVAL_S, cpu_s / _CPU_BUDGET), _MAX_INTERVAL_S)
        except (FewsightError, OSError) as error:
            interval_s = _MAX_INTERVAL_S
            if str(error) != previous_error:
                log.warning("keeping the previous gallery: %s", error)
