"""Where log records go: a progress bar on a terminal, and plain lines anywhere else."""

import faulthandler
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tqdm import tqdm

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


@contextmanager
def logging_to(path: Path | None) -> Iterator[None]:
    """Show fedduet's log, and append it to `path` with times and any crash of native code."""
    log = logging.getLogger("fedduet")
    log.setLevel(logging.INFO)
    handlers: list[logging.Handler] = [Console()]
    with ExitStack() as stack:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a", encoding="utf-8", errors="backslashreplace"))
            handlers.append(logging.StreamHandler(file))
            handlers[-1].setFormatter(logging.Formatter("%(asctime)s %(message)s", "%F %T"))
            if not faulthandler.is_enabled():
                faulthandler.enable(file)
                stack.callback(faulthandler.disable)
        for handler in handlers:
            log.addHandler(handler)
            stack.callback(handler.close)
            stack.callback(log.removeHandler, handler)
        log.propagate = False
        stack.callback(setattr, log, "propagate", True)
        yield
