"""Where log records go: a progress bar on a terminal, and plain lines anywhere else."""

import faulthandler
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from tqdm import tqdm

from fedduet.core.errors import UserError

log = logging.getLogger("fedduet")
BAR = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"


class Console(logging.Handler):
    """A record with `done`, a share from 0 to 1, is progress."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: tqdm | None = None

    def emit(self, record: logging.LogRecord) -> None:
        text, done = self.format(record), getattr(record, "done", None)
        try:
            if done is None or not sys.stderr.isatty():
                tqdm.write(text, sys.stderr)
            elif self._bar is None:
                self._bar = tqdm(desc=text, total=1, initial=done, bar_format=BAR, leave=False)
            else:
                self._bar.update(done - self._bar.n)
                self._bar.set_description_str(text)
        except OSError:  # a closed terminal must not end a run
            self.handleError(record)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        super().close()


def report_error(error: BaseException) -> None:
    """A fault that the user can put right is shown without a traceback."""
    if isinstance(error, UserError | OSError | KeyboardInterrupt):
        log.error("fedduet: %s", str(error) or "interrupted.")
    else:
        log.error("fedduet: an unexpected error.", exc_info=error)


@contextmanager
def logging_to(path: Path | None) -> Iterator[None]:
    """Show fedduet's log, and append it to `path` if there is one."""
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with _handled_by(Console()), log_file(path) if path else nullcontext():
            yield
    finally:
        log.propagate = True


@contextmanager
def log_file(path: Path) -> Iterator[None]:
    """Append the log to a file, with times and any crash of native code."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        file = stack.enter_context(path.open("a", encoding="utf-8", errors="backslashreplace"))
        handler = logging.StreamHandler(file)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%F %T"))
        stack.enter_context(_handled_by(handler))
        if not faulthandler.is_enabled():
            faulthandler.enable(file)
            stack.callback(faulthandler.disable)
        yield


@contextmanager
def _handled_by(handler: logging.Handler) -> Iterator[None]:
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
