"""Sharing one task's training images among the clients. Each function gives each image's client."""

import numpy as np

from fedduet.core.errors import UserError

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


def split_by_count(
    labels: np.ndarray, clients: int, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Each client holds `count` classes, and a class's images go evenly to its holders."""
    classes = np.unique(labels)
    check_count(count, len(classes), clients)
    holds = _covering(len(classes), clients, count, rng)
    owners = np.empty(len(labels), dtype=np.int64)
    for label, holders in zip(classes, holds.T, strict=True):
        rows = rng.permutation(np.flatnonzero(labels == label))
        owners[rows] = np.resize(rng.permutation(np.flatnonzero(holders)), len(rows))
    return owners


def check_count(count: int, classes: int, clients: int) -> None:
    if count > classes:
        raise UserError(
            f"partitions: classes{count} gives each client {count} classes of a task, and a task "
            f"has only {classes}. Use a smaller number, or fewer tasks."
        )
    if count * clients < classes:
        raise UserError(
            f"partitions: under classes{count}, {clients} clients cannot hold all {classes} "
            "classes of a task. Use a larger number, more clients or more tasks."
        )


def _covering(classes: int, clients: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Who holds what, bool [clients, classes]. All ways to hold every class are equally likely.

    Drawing until every class is held gives the same, but takes for ever if few classes are spare.
    """
    from scipy.stats import hypergeom  # slow to import

    # With u classes unheld, a client takes n of them with the log-probability takes[u, n].
    unheld, new = np.arange(classes + 1)[:, None], np.arange(count + 1)
    takes, after = hypergeom.logpmf(new, classes, unheld, count), np.maximum(unheld - new, 0)
    # With u classes unheld, c more clients take them all with the log-probability covers[c][u].
    covers = [np.where(unheld[:, 0] == 0, 0, -np.inf)]
    for _ in range(clients):
        covers.append(np.logaddexp.reduce(takes + covers[-1][after], axis=1))

    holds = np.zeros((clients, classes), dtype=bool)
    for client in range(clients):
        is_held = holds.any(axis=0)
        u, later = classes - is_held.sum(), clients - client - 1
        chances = np.exp(takes[u] + covers[later][after[u]] - covers[later + 1][u])
        taken = rng.choice(new, p=chances / chances.sum())
        holds[client, rng.permutation(np.flatnonzero(~is_held))[:taken]] = True
        holds[client, rng.permutation(np.flatnonzero(is_held))[: count - taken]] = True
    return holds


def apportion(count: int, shares: np.ndarray) -> np.ndarray:
    """The owners of `count` items, in proportion to `shares`."""
    bounds = np.rint(np.cumsum(shares) / shares.sum() * count).astype(np.int64)
    return np.repeat(np.arange(len(shares)), np.diff(bounds, prepend=0))
