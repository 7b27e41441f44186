"""What each method asks of a device at ViT-B/16's size, as `benchmarks.operators` counted it."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FILE = Path(__file__).with_name("counts.json")
BATCH, TEST_BATCH = 16, 100
POINTS = ((1, 10), (1, 40), (9, 10))
"""Each method is counted in these tasks, from 0, with so many classes in each task."""


class Count(NamedTuple):
    calls: float
    """Dispatched operators. Each costs the host some time, whatever the device."""
    half: float
    """Floating-point operations of matrix products and attention in 16 bits."""
    single: float
    """The same in float32."""
    moved: float
    """Bytes that all the operators read and write."""


class Cost(NamedTuple):
    """Of one client."""

    step: Count
    """A training step on BATCH images, as a mean over the rounds."""
    once: Count
    """What is done once in a task, for BATCH images."""
    test: Count
    """A batch of TEST_BATCH test images."""
    memory: float
    """The bytes that a step keeps for its backward pass, with gradients and optimiser."""
    upload: float
    """The bytes of a round's upload."""


@cache
def rows() -> dict[str, list[dict[str, Any]]]:
    """By METHOD or METHOD:VARIANT, its cost at each of the POINTS."""
    return json.loads(FILE.read_bytes())


def cost(row: str, task: int, classes: float, seen: float) -> Cost:
    """In task number `task`, which has `classes` classes, when `seen` have arrived in all.

    Work grows with the task's classes, whose texts a step encodes. It also grows with tasks × seen
    classes, which is what teachers encode. Calls grow with the task alone.
    """
    texts = [(1, k, (t + 1) ** 2 * k) for t, k in POINTS]
    shares = np.linalg.solve(np.transpose(texts), (1, classes, (task + 1) * seen))
    points = rows()[row]

    def mixed(name: str) -> Any:
        return np.maximum(0, shares @ np.array([point[name] for point in points]))

    def count(name: str) -> Count:
        tasks, calls = (POINTS[0][0], POINTS[2][0]), (points[0][name][0], points[2][name][0])
        return Count(float(np.interp(task, tasks, calls)), *mixed(name)[1:])

    return Cost(count("step"), count("once"), count("test"), mixed("memory"), mixed("upload"))
