"""Sharing a machine's GPUs among its jobs."""

import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

from fedduet.core import nvidia
from fedduet.core.files import is_locked, locked

WHOLE = 1000
"""Shares of a card are in thousandths."""


def visible() -> list[str]:
    """The NVIDIA GPUs that this process may use."""
    names = nvidia.allowed()
    return nvidia.query("index") if names is None else names


def memory_mb() -> float:
    """Of the smallest card. It is 0 where runs cannot share one, or its size is unknown."""
    cards = [line.split(", ") for line in nvidia.query("memory.total,compute_mode")]
    if not cards or any(name.startswith("MIG-") for name in visible()):
        return 0
    sizes = [
        re.fullmatch(r"(\d+) MiB", card[0]) if card[-1] == "Default" else None for card in cards
    ]
    return min(int(size[1]) * 2**20 / 1e6 if size else 0 for size in sizes)


@contextmanager
def claim_gpu(among: int = 1) -> Iterator[int]:
    """Wait for a share of 1 / `among` of a GPU, and yield that one's place among the visible ones.

    A claim is a locked file, so the system frees it however the job ends.
    """
    if not (names := visible()):
        yield 0
        return
    # Each SLURM job numbers its GPUs from 0.
    owner = f"{os.getuid()}-{os.getenv('SLURM_JOB_ID', 'local')}"
    folder = Path(tempfile.gettempdir(), f"fedduet-gpus-{owner}")
    folder.mkdir(0o700, exist_ok=True)
    cards = [folder / f"card-{quote(name, safe='')}" for name in names]
    with ExitStack() as held:
        # A job that waits keeps its place in the queue, so smaller ones cannot pass it for ever.
        with locked(folder / "queue"):
            place = _wait_for_room(cards, WHOLE // among)
            held.enter_context(locked(cards[place] / f"{WHOLE // among}-{uuid4()}"))
        yield place


def _wait_for_room(cards: list[Path], share: int) -> int:
    """The place of the emptiest card, once the share fits on it."""
    waiting = False
    while True:
        taken = [_taken(card) for card in cards]
        if min(taken) + share <= WHOLE:
            return taken.index(min(taken))
        if not waiting:
            logging.getLogger(__name__).info("Waiting for room on a GPU.")
        waiting = True
        time.sleep(0.2)


def _taken(card: Path) -> int:
    """The sum of the shares that live jobs hold."""
    shares = 0
    for claim in card.glob("*"):
        if is_locked(claim):
            shares += int(claim.name.partition("-")[0])
        else:
            claim.unlink(missing_ok=True)
    return shares
