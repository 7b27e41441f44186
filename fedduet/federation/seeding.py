"""Seeding every generator that a method may draw from, for one call of it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fedduet.core.seeds import derive


@contextmanager
def seeded(device: torch.device, *purpose: int | str) -> Iterator[np.random.Generator]:
    """Seed the global generators of torch, NumPy and Python, and yield a generator of NumPy's.

    The caller's global generators are put back afterwards.
    """
    rng = derive(*purpose)
    seed = int(rng.integers(2**63))
    gpus = [device] if device.type == "cuda" else []
    numpy_before, python_before = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield rng
    finally:
        np.random.set_state(numpy_before)
        random.setstate(python_before)
