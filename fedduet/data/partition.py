"""A scenario: for each training image, at which step which client gets it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import UserError
from fedduet.core.files import Format
from fedduet.core.seeds import derive
from fedduet.data.jobs import SITES, Partition, class_count, concentration
from fedduet.data.schedules import JOINT, clients_at, stays
from fedduet.data.splits import capped_split, split, split_by_count
from fedduet.data.store import Store
from fedduet.data.stream import Task, sequence

FORMAT = Format("fedduet-partition", 1)


class Scenario(NamedTuple):
    owners: np.ndarray
    """The client of each row of the store; -1 for test images."""
    steps: np.ndarray | None
    """The step at which each training image arrives, and from which each test image is scored.
    None if all clients meet each task together, so that the steps are the tasks."""
    joined: np.ndarray
    """The step from which each client is there."""
    learned: list[Task]
    """What the loop runs."""
    scored: list[Task]
    """What the evaluator scores. It differs only for joint training, which learns one task."""


def stream_of(job: Partition, store: Store) -> list[Task]:
    return store.tasks(job.tasks, job.class_order, job.initial_classes)


def build(job: Partition, results: Path, compute: Compute = AUTO) -> None:
    store = Store(job.data.output(results))
    if job.data.has_steps:
        tasks = np.where(store.is_test, -1, store.recorded_steps)
    else:
        tasks = np.full(len(store), -1)
        for task in stream_of(job, store):
            tasks[store.task_rows(task, test=False)] = task.index
    owners = np.full(len(store), -1)
    for number in np.unique(tasks[tasks >= 0]).tolist():
        rows = np.flatnonzero(tasks == number)
        owners[rows] = _owners(job, store, rows, number)
    arrays = {"owners": owners}
    if job.schedule != "together":
        arrays["steps"] = _steps(job, store, tasks, owners)
    FORMAT.write_arrays(job.output(results), arrays)


def _owners(job: Partition, store: Store, rows: np.ndarray, task: int) -> np.ndarray:
    if job.scheme == SITES:
        return store.sites[rows]
    labels, rng = store.labels[rows], derive(job.seed, "partition", task)
    clients = clients_at(job.schedule, task, job.tasks, job.clients)
    if count := class_count(job.scheme):
        return split_by_count(labels, clients, count, rng)
    if (beta := concentration(job.scheme)) and job.capped:
        return capped_split(labels, clients, beta, rng)
    return split(labels, clients, beta, rng)


def _steps(job: Partition, store: Store, tasks: np.ndarray, owners: np.ndarray) -> np.ndarray:
    rng = derive(job.seed, "schedule")
    begins, lengths = stays(job.schedule, job.tasks, job.clients, rng)
    steps = np.where(store.is_test, -1, begins[owners, tasks])
    for client, task in np.argwhere(lengths > 1):  # it gets an even part in each of those steps
        rows = rng.permutation(np.flatnonzero((owners == client) & (tasks == task)))
        steps[rows] += np.arange(len(rows)) % lengths[client, task]
    if job.schedule == JOINT:  # it is scored as if the tasks had come one by one
        is_by_part = store.manifest["stream"] != "class"
        return np.where(store.is_test, store.parts if is_by_part else _arrivals(store, tasks), 0)
    if empty := sorted(set(range(job.steps)) - set(steps.tolist())):
        raise UserError(
            f"schedule: at seed {job.seed}, no client gets an image at step {empty[0] + 1} of "
            f"{job.steps}. Use more training images, or a less skewed partition."
        )
    return np.where(store.is_test, _arrivals(store, steps), steps)


def _arrivals(store: Store, steps: np.ndarray) -> np.ndarray:
    """For each row, the first step at which any client gets an image of its class."""
    firsts = np.full(len(store.classes), steps.max())
    np.minimum.at(firsts, store.labels[~store.is_test], steps[~store.is_test])
    return firsts[store.labels]


def read_scenario(job: Partition, store: Store, results: Path) -> Scenario:
    arrays = FORMAT.read_arrays(job.output(results))
    owners, steps = arrays["owners"], arrays.get("steps")
    joined = np.zeros(job.clients, dtype=np.int64)
    if job.schedule == "joining":
        present = [clients_at(job.schedule, t, job.tasks, job.clients) for t in range(job.tasks)]
        joined = np.searchsorted(present, range(job.clients), side="right")
    elif job.scheme == SITES and job.data.has_steps:
        joined += job.steps - 1
        np.minimum.at(joined, owners[~store.is_test], store.recorded_steps[~store.is_test])

    if job.data.has_steps:
        tasks = _by_step(job, store, store.recorded_steps, range(len(store.classes)))
    else:
        tasks = stream_of(job, store)
        if steps is not None and job.schedule != JOINT:
            tasks = _by_step(job, store, steps, tasks[-1].seen)
    if job.schedule == JOINT:
        everything = Task(tasks[-1].seen, (), "domain" if tasks[0].stream == "domain" else "class")
        return Scenario(owners, steps, joined, [everything], tasks)
    return Scenario(owners, steps, joined, tasks, tasks)


def _by_step(job: Partition, store: Store, steps: np.ndarray, order: Sequence[int]) -> list[Task]:
    """A step's task has every class that any client gets at that step."""
    groups = []
    for step in range(job.steps):
        brought = set(store.labels[~store.is_test & (steps == step)].tolist())
        groups.append(tuple(label for label in order if label in brought))
    return sequence(groups, "class")
