"""Sharing each task's training images among the clients."""

from pathlib import Path

import numpy as np

from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import UserError
from fedduet.core.files import Format
from fedduet.core.seeds import derive
from fedduet.data.jobs import SITES, Partition, concentration
from fedduet.data.store import Store
from fedduet.data.stream import Task

FORMAT = Format("fedduet-partition", 1)
DRAWS = 1000


def split(
    labels: np.ndarray, clients: int, beta: float | None, rng: np.random.Generator
) -> np.ndarray:
    """The client of each image: even at random, or by Dirichlet(β) shares of each class.

    There is one draw and no retry, so a client may get few images or none.
    """
    if beta is None:
        return rng.permutation(clients)[rng.permutation(len(labels)) % clients]
    owners = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        owners[rows] = apportion(len(rows), rng.dirichlet(np.full(clients, beta)))
    return owners


def capped_split(
    labels: np.ndarray, clients: int, beta: float, rng: np.random.Generator
) -> np.ndarray:
    """The Fed-Duet authors' Dirichlet split, which is drawn again until no client is empty.

    Each class in turn is shared among the clients that are still below an even share of the task.
    """
    for _ in range(DRAWS):
        owners, held = np.empty(len(labels), dtype=np.int64), np.zeros(clients, dtype=np.int64)
        for label in np.unique(labels):
            rows = rng.permutation(np.flatnonzero(labels == label))
            takers = np.flatnonzero(held < len(labels) / clients)
            owners[rows] = takers[apportion(len(rows), rng.dirichlet(np.full(len(takers), beta)))]
            held += np.bincount(owners[rows], minlength=clients)
        if held.all():
            return owners
    raise UserError(
        f"protocol: the authors' split gives every client an image, and {DRAWS} draws at "
        f"β={beta:g} could not do so for {clients} clients and a task of {len(labels)} images. "
        "Use fewer clients, or a larger β."
    )


def apportion(count: int, shares: np.ndarray) -> np.ndarray:
    """The owners of `count` items, in proportion to `shares`."""
    bounds = np.rint(np.cumsum(shares) / shares.sum() * count).astype(np.int64)
    return np.repeat(np.arange(len(shares)), np.diff(bounds, prepend=0))


def stream_of(job: Partition, store: Store) -> list[Task]:
    return store.tasks(job.tasks, job.class_order, job.initial_classes)


def build(job: Partition, results: Path, compute: Compute = AUTO) -> None:
    store = Store(job.data.output(results))
    owners = np.full(len(store), -1)
    for task in stream_of(job, store):
        rows = store.task_rows(task, test=False)
        rng, beta = derive(job.seed, "partition", task.index), concentration(job.scheme)
        if job.scheme == SITES:
            owners[rows] = store.sites[rows]
        elif job.capped and beta:
            owners[rows] = capped_split(store.labels[rows], job.clients, beta, rng)
        else:
            owners[rows] = split(store.labels[rows], job.clients, beta, rng)
    FORMAT.write_arrays(job.output(results), {"owners": owners})


def read_owners(path: Path) -> np.ndarray:
    """The client of each row of the store; -1 for test images."""
    return FORMAT.read_arrays(path)["owners"]
