"""JSON commands, which HTTP and MQTT share."""

import json
import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, Field

from fewsight.config.limits import MAX_DEADLINE_MS, MAX_HEADER_BYTES, MAX_NAME_BYTES
from fewsight.core.errors import FewsightError
from fewsight.server.service import RecognitionService
from fewsight.transport.codec import check_camera_name

_MAX_LABELS = 10_000
_MAX_REPORTED_ERRORS, _MAX_ERROR_LENGTH = 5, 1000

Name = Annotated[str, AfterValidator(lambda text: check_camera_name(text.encode()))]
Labels = Annotated[list[Name], Field(max_length=_MAX_LABELS)]
TriggerId = Annotated[str, Field(max_length=MAX_NAME_BYTES)] | Annotated[int, Field(ge=-(2**63), lt=2**64)]

log = logging.getLogger(__name__)


class Command(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    pass


class TriggerCommand(Command):
    camera: Name = Field(description="A camera or a station.")
    trigger: TriggerId = Field(default_factory=lambda: str(uuid.uuid4()), description="The answer repeats it.")
    deadline_ms: float = Field(1000, gt=0, le=MAX_DEADLINE_MS)


class ExpectCommand(Command):
    camera: Name
    expect: Labels | None


def handle_command(service: RecognitionService, name: str, payload: bytes) -> None:
    """Handle a command from a sink, where a rejection can only be published as an `answer`."""
    fields = None
    try:
        if len(payload) > MAX_HEADER_BYTES:
            raise FewsightError(f"it is over the limit of {MAX_HEADER_BYTES} bytes")
        fields = json.loads(payload)
        if name == "trigger":
            trigger = TriggerCommand.model_validate(fields)
            service.register_trigger(trigger.trigger, trigger.camera, trigger.deadline_ms)
        else:
            expect = ExpectCommand.model_validate(fields)
            service.update_camera(expect.camera, {"expect": expect.expect})
    except (FewsightError, OSError, ValueError, RecursionError) as error:
        cause = format_validation_errors(error.errors()) if isinstance(error, pydantic.ValidationError) else error
        log.warning("rejected a message on the %s topic: %s", name, cause)
        service.publish_answer({**_extract_ids(fields), "timed_out": False, "error": f"rejected the {name}: {cause}"})


def format_validation_errors(errors: Sequence[Any]) -> str:
    lines = (f"{'.'.join(map(str, error['loc'])) or 'it'}: {error['msg']}" for error in errors[:_MAX_REPORTED_ERRORS])
    return "; ".join(lines)[:_MAX_ERROR_LENGTH].encode(errors="backslashreplace").decode()


def _extract_ids(fields: Any) -> dict[str, str | int]:
    """Return the valid ids of a rejected command, so that its sender can recognize the rejection."""
    ids: dict[str, str | int] = {}
    field_types: dict[str, Any] = {"camera": Name, "trigger": TriggerId}
    for key, field_type in field_types.items():
        with suppress(LookupError, TypeError, ValueError):
            ids[key] = pydantic.TypeAdapter(field_type).validate_python(fields[key])
    return ids
