"""Where and how a job computes. That changes only rounding, so it is in no key."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Compute(NamedTuple):
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    threads: int | None = None
    """None leaves them to torch."""
    compile: bool = False
    gpu: int = 0
    """Which of the visible GPUs `auto` and `cuda` mean."""
    track: tuple[str, ...] = ()
    """Where a run shows its progress: tensorboard, wandb."""

    @contextmanager
    def thread_limit(self) -> Iterator[None]:
        """For torch, if the job's code has imported it."""
        if not self.threads or (torch := sys.modules.get("torch")) is None:
            yield
            return
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)


AUTO = Compute()
