"""Metrics as pure functions of what a run has kept. One that is undefined is NaN."""

from collections.abc import Iterable, Mapping
from math import isnan, nan
from statistics import fmean
from typing import Literal

import numpy as np

from fedduet.federation.counts import Count, Counts


class Accuracy:
    """In per cent. `matrix[i][j]` is a_ij: the accuracy on task j after task i, for j ≤ i.

    A step's accuracy pools all seen test images, or is the unweighted mean over the seen tasks.
    Where classes recur, task j has those that first arrived at step j. If none did, a_ij is NaN.
    """

    def __init__(self, counts: Iterable[Count], pooled: bool = True) -> None:
        counts = Counts(counts)
        step, _, _, right, scored = counts.array.T
        rows = accuracy_by(counts, "task").tolist()
        self.matrix: list[list[float]] = [row[: i + 1] for i, row in enumerate(rows)]
        together = (100 * np.bincount(step, right) / np.bincount(step, scored)).tolist()
        self.steps: list[float] = together if pooled else [fmean(row) for row in self.matrix]

    @property
    def forgetting(self) -> float:
        """Eq. 7."""
        *before, final = self.matrix
        return _mean(max(row[j] for row in before[j:]) - final[j] for j in range(len(before)))

    @property
    def backward_transfer(self) -> float:
        """The mean change on a task, from when it was learned to the end."""
        *before, final = self.matrix
        return _mean(final[j] - row[j] for j, row in enumerate(before))

    @property
    def stability(self) -> float:
        """Eq. 8, as a mean over the steps that have earlier tasks."""
        return _mean(_mean(row[:-1]) for row in self.matrix[1:])

    @property
    def plasticity(self) -> float:
        """Eq. 9, as a mean over all steps."""
        return _mean(row[-1] for row in self.matrix)

    def utility(self, zeta: float) -> float:
        """Eq. 10."""
        return zeta * self.stability + (1 - zeta) * self.plasticity


def accuracies(counts: Iterable[Count], pooled: bool = True) -> dict[str, float]:
    """Avg, the mean over steps, and Last: what the authors' code prints under those names."""
    steps = Accuracy(counts, pooled).steps
    return {"avg_acc": fmean(steps), "last_acc": steps[-1]}


def accuracy_by(counts: Iterable[Count], field: Literal["task", "client"]) -> np.ndarray:
    """In per cent, [steps, tasks or clients]. NaN where nothing was scored."""
    step, task, client, right, scored = Counts(counts).array.T
    column = task if field == "task" else client
    correct, total = np.zeros((2, step.max() + 1, column.max() + 1))
    np.add.at(correct, (step, column), right)
    np.add.at(total, (step, column), scored)
    return 100 * correct / np.where(total > 0, total, nan)


def recall(ranks: np.ndarray, k: int) -> float:
    """Eq. 11 in per cent, from histograms [clients, ranks], as a mean over the clients."""
    return _mean(
        100 * histogram[:k].sum() / histogram.sum() for histogram in ranks if histogram.any()
    )


def similarities(sums: Mapping[str, np.ndarray]) -> tuple[float, float]:
    """Eq. 12's two terms, as means over the clients: of matched pairs, and of all other pairs."""
    sizes = sums["image_to_text"].sum(axis=1)
    paired = sizes > 1
    n, matched = sizes[paired], sums["matched_sum"][paired]
    return _mean(matched / n), _mean((all_pairs(sums)[paired] - matched) / (n * (n - 1)))


def all_pairs(sums: Mapping[str, np.ndarray]) -> np.ndarray:
    """Each client's sum of similarities over all pairs of an image and a text."""
    if "pairs_sum" in sums:
        return sums["pairs_sum"]
    return (sums["image_sum"] * sums["text_sum"]).sum(axis=1)


def _mean(values: Iterable[float]) -> float:
    """Of those that are defined."""
    listed = [value for value in values if not isnan(value)]
    return fmean(listed) if listed else nan
