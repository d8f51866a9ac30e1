"""Drop the frames that a camera resends after a disconnection, if this daemon or an earlier one has taken them."""

import logging
import os
import struct
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fewsight.core.errors import check_format_version
from fewsight.imaging.frame import Frame
from fewsight.transport.codec import MAX_SESSION

FORMAT_VERSION = 1
MAX_SESSIONS = 4096

_FILE_NAME = "sessions.bin"
# The file is a header of magic and version, then a session and its last answered `seq` in each record. It is
# overwritten in place and not synced, which is cheap and works on a full disk. After a torn write each record is still
# valid, and a missing or outdated one only makes some frames get a second result.
_MAGIC = int.from_bytes(b"fewsight", "little")
_RECORD = struct.Struct("<qq")
_SAVE_INTERVAL_S = 0.1
_FINAL_SAVE_TIMEOUT_S = 2.0

log = logging.getLogger(__name__)


class SessionLedger:
    """The last `seq` of each resend session.

    Thread-safe without a lock, which would cost every batch: each shared step is one operation on a dict.
    """

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / _FILE_NAME
        self._answered_seqs = self._read_records()  # Least recently used first.
        # The last enqueued `seq` and the camera of each session.
        self._positions = {session: (seq, "") for session, seq in self._answered_seqs.items()}
        self._has_unanswered_frames = self._has_logged_error = False

    def enqueue_new_frames(
        self,
        frames: list[Frame],
        senders: list[Hashable],
        enqueue_frames: Callable[[Sequence[Frame], Sequence[Hashable], bool], None],
    ) -> None:
        """Remove the duplicates from `frames` and `senders`, and enqueue the rest as lossless."""
        positions: dict[int, tuple[int, str]] = {}
        duplicate_indices = []
        for index, frame in enumerate(frames):
            if (session := frame.resend_session) and (seq := frame.seq) is not None and 0 <= seq <= MAX_SESSION:
                position = positions.get(session) or self._positions.get(session)
                if position and seq <= position[0]:
                    duplicate_indices.append(index)
                else:
                    positions[session] = seq, frame.camera
        while duplicate_indices:
            index = duplicate_indices.pop()
            del frames[index], senders[index]
        enqueue_frames(frames, senders, True)
        self._positions.update(positions)  # Only now are the frames counted as pending.
        self._has_unanswered_frames = True

    @contextmanager
    def save_periodically(self, count_pending_frames: Callable[[str], int]) -> Iterator[None]:
        """Save on a thread, and once more at exit. The function counts a camera's frames that have no result yet."""
        stop_event = threading.Event()

        def run_saves() -> None:
            has_changed = False
            while not stop_event.wait(_SAVE_INTERVAL_S):
                if has_changed:  # One interval late, so that the results have left the process.
                    self._write_records()
                has_changed = self._update_answered_seqs(count_pending_frames)
            if self._update_answered_seqs(count_pending_frames) or has_changed:
                self._write_records()

        thread = threading.Thread(target=run_saves, name="sessions", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join(_FINAL_SAVE_TIMEOUT_S)  # A dead mount can block it.

    def _update_answered_seqs(self, count_pending_frames: Callable[[str], int]) -> bool:
        """A camera's results are in order, so its pending frames are its last ones. Return whether any changed."""
        if not self._has_unanswered_frames:
            return False
        self._has_unanswered_frames = has_changed = False
        for session, (seq, camera) in self._positions.copy().items():
            if (previous_seq := self._answered_seqs.get(session, -1)) < seq:
                pending_count = count_pending_frames(camera)
                self._answered_seqs.pop(session, None)
                self._answered_seqs[session] = max(previous_seq, int(seq) - pending_count)
                has_changed |= self._answered_seqs[session] != previous_seq
                if pending_count:
                    self._has_unanswered_frames = True
        for session in list(self._answered_seqs)[:-MAX_SESSIONS]:
            del self._answered_seqs[session], self._positions[session]
        return has_changed

    def _read_records(self) -> dict[int, int]:
        try:
            content = self._path.read_bytes()
        except FileNotFoundError:
            return {}
        except OSError as error:
            log.warning("cannot read %s: %s. Resent frames may get a second result", self._path, error.strerror)
            return {}
        records = _RECORD.iter_unpack(content[: len(content) - len(content) % _RECORD.size])
        magic, version = next(records, (0, 0))
        if magic != _MAGIC:
            log.warning("%s is damaged. Resent frames may get a second result", self._path)
            return {}
        check_format_version(self._path, version, FORMAT_VERSION)
        return dict(records)

    def _write_records(self) -> None:
        records = [(_MAGIC, FORMAT_VERSION), *self._answered_seqs.items()]
        try:
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.write(b"".join(_RECORD.pack(*record) for record in records))
                file.truncate()
        except OSError as error:
            if not self._has_logged_error:
                log.warning("cannot write %s: %s. A restart may repeat results", self._path, error.strerror)
            self._has_logged_error = True
        else:
            self._has_logged_error = False
