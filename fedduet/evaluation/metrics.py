"""Metrics in per cent, as pure functions of raw counts."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from fedduet.federation.record import Count


def step_accuracies(counts: Iterable[Count]) -> list[float]:
    """A_i: the accuracy on all seen test images after each task, pooled over the clients."""
    correct: Counter[int] = Counter()
    total: Counter[int] = Counter()
    for count in counts:
        correct[count.step] += count.correct
        total[count.step] += count.total
    return [100 * correct[step] / total[step] for step in sorted(total)]


def accuracies(counts: Iterable[Count]) -> dict[str, float]:
    """Avg, the mean of A_i, and Last, A_T: what the authors' code prints under those names."""
    steps = step_accuracies(counts)
    return {"avg_acc": fmean(steps), "last_acc": steps[-1]}
