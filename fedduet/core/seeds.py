"""Randomness derived from a description of its use, so that the order of work changes nothing."""

import hashlib

import numpy as np


def derive(*purpose: int | str | None) -> np.random.Generator:
    """A generator that depends on `purpose` alone, e.g. (seed, task, round, client)."""
    digest = hashlib.sha256("/".join(map(str, purpose)).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))
