"""Errors whose message is written for the user, and is shown without a traceback."""


class FewsightError(Exception):
    """An error that the user can correct. The message names the cause and, where known, the remedy."""


class BadFrame(FewsightError, ValueError):
    """A frame or image is invalid. Other frames are not affected."""


class NotFoundError(FewsightError):
    """A class, image, group or camera does not exist."""


class QueueFullError(FewsightError):
    """A bounded queue is full. A retry may succeed."""


def check_format_version(source: object, version: int, supported_version: int) -> None:
    """Reject stored data that a later release wrote. `source` names it in the error."""
    if version > supported_version:
        raise FewsightError(f"{source} has format version {version}; upgrade fewsight to use it")
