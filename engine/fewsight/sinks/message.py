"""The unit that sinks and event streams receive."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

MessageKind = Literal["result", "event", "answer", "status", "heartbeat"]

_BYTES_PER_OBJECT = 1500
_BYTES_PER_CAMERA = 100


@dataclass(frozen=True, slots=True)
class OutboundMessage:
    """`preceding_event_id` orders a queued message among the events, which are not queued with it."""

    kind: MessageKind
    message: Mapping[str, Any]
    preceding_event_id: int = 0

    def to_json(self) -> bytes:
        return json.dumps({"type": self.kind, **self.message}, default=bytes.hex).encode()

    @property
    def is_untriggered_result(self) -> bool:
        """Sinks receive untriggered results only on request, and a full queue drops them first."""
        return self.kind == "result" and "trigger" not in self.message

    @property
    def estimated_bytes(self) -> int:
        """Approximate memory use. An exact measurement would be too slow for the publishing thread."""
        return (
            _BYTES_PER_OBJECT * (1 + len(self.message.get("objects", ())))
            + _BYTES_PER_CAMERA * len(self.message.get("cameras", ()))
            + sys.getsizeof(self.message.get("trigger"))
        )
