"""Giving each job on a machine a GPU of its own."""

import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from fedduet.core import nvidia


def visible() -> list[str]:
    """The NVIDIA GPUs that this process may use."""
    names = nvidia.allowed()
    return nvidia.query("index") if names is None else names


@contextmanager
def claim_gpu() -> Iterator[int]:
    """Wait for a free GPU, and yield its place among the visible ones.

    The system frees it however the job ends.
    """
    with ExitStack() as held:
        names = visible()
        yield names.index(_claim(names, held)) if names else 0


def _claim(names: list[str], held: ExitStack) -> str:
    # Each SLURM job numbers its GPUs from 0.
    owner = f"{os.getuid()}-{os.getenv('SLURM_JOB_ID', 'local')}"
    folder = Path(tempfile.gettempdir(), f"fedduet-gpus-{owner}")
    folder.mkdir(0o700, exist_ok=True)
    locks = {n: held.enter_context((folder / quote(n, safe="")).open("a")) for n in names}
    waiting = False
    while True:
        for name, lock in locks.items():
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return name
        if not waiting:
            logging.getLogger(__name__).info("Waiting for one of the GPUs %s.", ", ".join(names))
        waiting = True
        time.sleep(0.2)
