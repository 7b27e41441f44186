"""The note that an unfinished job keeps beside its output, for `fedduet status` on any host."""

import logging
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Literal, NamedTuple, Self

from fedduet.core.errors import Damaged
from fedduet.core.files import Format

FORMAT = Format("fedduet-attempt", 1)
NAME = "attempt.json"
PULSE, SILENCE = 20, 180
"""Seconds between a live job's notes, and those after which a silent job counts as dead."""


class Standing(NamedTuple):
    state: Literal["finished", "running", "failed", "pending"]
    done: float = 0
    log: str | None = None
    reason: str = ""
    seconds_left: float | None = None


def standing(output: Path) -> Standing:
    """How far the job that writes `output` has come."""
    try:
        path = output.with_name(NAME)
        note = FORMAT.read_json(path) if path.exists() else None
    except Damaged:
        note = None
    if output.exists():
        return Standing("finished", 1)
    if note is None:
        return Standing("pending")
    if note["error"] is None and _lives(note["host"], note["pid"], note["time"]):
        place = f"on {note['host']}"
        return Standing("running", note["done"], note["log"], place, note.get("seconds_left"))
    reason = note["error"] or "killed without notice, perhaps for lack of memory"
    return Standing("failed", note["done"], note["log"], reason)


def _lives(host: str, pid: int, seen: float) -> bool:
    if host == socket.gethostname():
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:  # another user's process
            pass
    return time.time() - seen < SILENCE


class Attempt(logging.Handler):
    """Keeps the note during a `with` block. It learns of progress from `done` in log records."""

    def __init__(self, output: Path, log: Path | None) -> None:
        super().__init__()
        self._path, self._log, self._done = output.with_name(NAME), log, 0.0
        self._first: tuple[float, float] | None = None
        self._seconds_left: float | None = None
        self._ended = threading.Event()
        self._pulse = threading.Thread(target=self._beat, daemon=True)

    def emit(self, record: logging.LogRecord) -> None:
        """The pace counts from the first report, since a resumed job starts part of the way."""
        if (done := getattr(record, "done", None)) is None:
            return
        self._done = done
        since, begun = self._first = self._first or (record.created, done)
        if done > begun:
            self._seconds_left = (1 - done) * (record.created - since) / (done - begun)

    def __enter__(self) -> Self:
        self._write()
        logging.getLogger("fedduet").addHandler(self)
        self._pulse.start()
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
        logging.getLogger("fedduet").removeHandler(self)
        self._ended.set()
        self._pulse.join()
        if kind is None:
            self._path.unlink(missing_ok=True)
        else:
            self._write(str(error) or kind.__name__)

    def _beat(self) -> None:
        while not self._ended.wait(PULSE):
            self._write()

    def _write(self, error: str | None = None) -> None:
        process = {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
        work = {"done": self._done, "seconds_left": self._seconds_left}
        outcome = {"log": self._log and str(self._log), "error": error}
        with suppress(OSError):  # a full disk is for the job to report
            FORMAT.write_json(self._path, process | work | outcome)
