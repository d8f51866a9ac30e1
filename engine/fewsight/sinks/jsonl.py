"""The file sink: one line of JSON for each message."""

import os
from pathlib import Path

from fewsight.sinks.base import Sink
from fewsight.sinks.message import OutboundMessage
from fewsight.sinks.registry import SinkContext, SinkSettings, SinkType
from fewsight.utils.filesystem import check_writable


class JsonLinesSink(Sink):
    def __init__(self, name: str, settings: SinkSettings, context: SinkContext) -> None:
        super().__init__(name, include_results=settings.results)
        self._path = Path(settings.to).expanduser()
        if not self._path.exists() or self._path.is_dir():
            check_writable(self._path)

    def send(self, message: OutboundMessage) -> None:
        line = message.to_json() + b"\n"
        # The file is reopened for each line, so that it can be rotated.
        with self._path.open("ab", buffering=0) as file:
            if (written_bytes := file.write(line)) < len(line):
                # A partial line would corrupt the next one.
                file.truncate(os.fstat(file.fileno()).st_size - written_bytes)
                raise OSError("the disk is full")


SINK_TYPE = SinkType(kind="file", schemes=("",), usage="a file path", create=JsonLinesSink)
