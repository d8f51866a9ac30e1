"""Stream frames from any kind of source, for `serve` and `publish`."""

import logging
import threading
from collections.abc import Iterator

from fewsight.capture.file import FileSource
from fewsight.capture.options import CaptureOptions, is_device, is_url, redact_url
from fewsight.capture.reader import RETRY_INTERVAL_S, CapturedFrame, OutageLogger, stream_live_frames
from fewsight.core.errors import FewsightError

log = logging.getLogger(__name__)


def stream_frames(source: str, options: CaptureOptions, stop_event: threading.Event) -> Iterator[CapturedFrame]:
    """Yield Unix times and frames in real time until `stop_event` is set, retrying a source that is unavailable.

    A frame is a DecodedImage, or the bytes of a JPEG or PNG as the source provided them. Files play in a loop.
    """
    _warn_of_unused_options(source, options)
    if is_url(source) or is_device(source):
        yield from stream_live_frames(source, options, stop_event)
        return
    file_source, outage_logger = FileSource(source, options.fps, loop=True), OutageLogger(source)
    while not stop_event.is_set():
        try:
            for frame in file_source.stream_paced(stop_event):
                outage_logger.record_frame()
                yield frame
        except (FewsightError, OSError) as error:
            outage_logger.record_failure(str(error))
            stop_event.wait(RETRY_INTERVAL_S)


def stream_frames_to_publish(
    source: str, options: CaptureOptions, *, loop: bool, paced: bool
) -> Iterator[CapturedFrame]:
    """Like `stream_frames`, but a source that is unavailable at the start is an error. The flags apply to files."""
    _warn_of_unused_options(source, options)
    unset_event = threading.Event()
    if is_url(source) or is_device(source):
        return stream_live_frames(source, options, unset_event, must_open=True)
    file_source = FileSource(source, options.fps, loop=loop)
    return file_source.stream_paced(unset_event) if paced else file_source.stream_unpaced()


def _warn_of_unused_options(source: str, options: CaptureOptions) -> None:
    if (options.size or options.exposure is not None) and not is_device(source):
        log.warning("size and exposure are for USB cameras, and do nothing for %s", redact_url(source))
