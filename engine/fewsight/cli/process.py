"""Process-wide setup: logging and signal handling."""

import contextlib
import datetime
import json
import logging
import signal
import warnings
from typing import Literal

from fewsight.cli.output import escape_control_characters

LogFormat = Literal["text", "json"]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _TextFormatter(logging.Formatter):
    """Escapes newlines, so that a camera or file name cannot forge a log line. A fatal error may span lines."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        lines = record.message.split("\n") if record.levelno == logging.CRITICAL else [record.message]
        return "fewsight: " + "\n".join(map(escape_control_characters, lines))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.timezone.utc).isoformat(timespec="milliseconds")
        fields = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def configure_logging(log_format: LogFormat = "text") -> None:
    """Log to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    for name in ("fewsight", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
    warnings.filterwarnings("ignore", module="PIL")  # The decoder raises its own error for an invalid image.
    logging.getLogger("fewsight").setLevel(logging.INFO)


def handle_stop_signals() -> contextlib.AbstractContextManager[None]:
    """Return a context that SIGINT or SIGTERM exits without an error. A second signal terminates the process."""

    def raise_interrupt(*_: object) -> None:
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)
        raise KeyboardInterrupt

    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, raise_interrupt)
    return contextlib.suppress(KeyboardInterrupt)
