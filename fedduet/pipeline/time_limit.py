"""Going on past SLURM's time limit: a job saves shortly before it, and puts itself back in the
queue. It keeps its job number, so Snakemake sees no failure and spends no retry."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fedduet.core.errors import Stopped, UserError

log = logging.getLogger(__name__)
MARGIN = 300
"""Seconds for saving, or a quarter of a shorter limit."""


class OutOfTime(Stopped):
    pass


class _Progress(logging.Handler):
    """A job reports how far it is, as `done` in a log record, when it has work to resume from."""

    seen = False

    def emit(self, record: logging.LogRecord) -> None:
        self.seen = self.seen or getattr(record, "done", 0) > 0


def seconds(text: str) -> int:
    """Of SLURM's [[DAYS-]HOURS:]MINUTES:SECONDS."""
    parts = reversed(text.replace("-", ":").split(":"))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


@contextmanager
def requeued_in_time() -> Iterator[None]:
    """A job that has saved no progress would repeat itself for ever, so it runs into the limit,
    unless others in its group have used most of the time."""
    job = os.environ["SLURM_JOB_ID"]
    asked = _slurm("squeue", "--noheader", f"--jobs={job}", "--format=%l %L")
    try:
        limit, left = map(seconds, asked.stdout.split())
    except ValueError:  # UNLIMITED, or no answer
        log.info("SLURM names no time limit: %s", (asked.stdout + asked.stderr).strip())
        yield
        return
    margin, progress = min(MARGIN, limit / 4), _Progress()
    logging.getLogger("fedduet").addHandler(progress)

    def stop(*_: object) -> None:
        if progress.seen or (limit > 4 * MARGIN and left < limit / 2):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise OutOfTime("it has reached the time limit, and goes on in a new job.")

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, max(left - margin, 0.01), margin / 10)
    try:
        yield
    except OutOfTime as error:
        log.info("fedduet: %s", error)
        done = _slurm("scontrol", "requeue", job)
        if done.returncode:
            raise UserError(f"SLURM refuses to queue the job again: {done.stderr}") from None
        time.sleep(margin)  # SLURM ends it
        raise
    finally:
        logging.getLogger("fedduet").removeHandler(progress)
        signal.setitimer(signal.ITIMER_REAL, 0)


def _slurm(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=False)
