"""At which step each client meets each task. docs/scenarios.md describes the schedules."""

import math
from typing import Literal

import numpy as np

ScheduleName = Literal["together", "own_order", "staggered", "joining"]
JOINT = "joint"
"""One client gets all tasks at once. It is also the name of every method's variant that does so."""
RECORDED = "recorded"
"""The steps are those in an own dataset's `step` column."""
AnySchedule = ScheduleName | Literal["joint", "recorded"]


def step_count(schedule: AnySchedule, tasks: int) -> int:
    return 2 * tasks - 1 if schedule == "staggered" else tasks


def clients_at(schedule: AnySchedule, task: int, tasks: int, clients: int) -> int:
    """How many clients share a task's images. They are those with the lowest numbers."""
    if schedule != "joining":
        return clients
    first = math.ceil(clients / 2)
    return first + (clients - first) * task // (tasks - 1)


def stays(
    schedule: AnySchedule, tasks: int, clients: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """[clients, tasks] twice: the step at which a client begins a task, and for how many steps."""
    begins = np.tile(np.arange(tasks), (clients, 1))
    if schedule == JOINT:
        begins = np.zeros_like(begins)
    if schedule == "own_order":
        begins = rng.permuted(begins, axis=1)
    if schedule != "staggered":
        return begins, np.ones_like(begins)
    for task in range(1, tasks):
        is_late = rng.permutation(clients) < clients // 2
        begins[:, task] = 2 * task - 1 + is_late
    return begins, np.diff(begins, append=step_count(schedule, tasks))
