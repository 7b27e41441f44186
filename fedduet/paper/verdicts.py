"""From margins over seeds to a verdict."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

Verdict = Literal["holds", "fails", "within seed noise", "not run"]
CONFIDENCE = 0.95


class Check(NamedTuple):
    """One inequality. Its margin is positive if the claim is right, and empty if not measured."""

    text: str
    margins: Sequence[float] = ()
    """One per seed. Runs at one seed share their partition, so differences are paired."""

    @property
    def margin(self) -> float:
        return float(np.mean(self.margins)) if len(self.margins) else float("nan")

    @property
    def noise(self) -> float:
        """The bound of a one-sided t-test on the mean margin. One seed shows no noise."""
        if (n := len(self.margins)) < 2:
            return 0.0
        return float(stdtrit(n - 1, CONFIDENCE) * np.std(self.margins, ddof=1) / n**0.5)

    @property
    def verdict(self) -> Verdict:
        if np.isnan(self.margin):
            return "not run"
        if abs(self.margin) <= self.noise + 1e-9:
            return "within seed noise"
        return "holds" if self.margin > 0 else "fails"


def overall(checks: Sequence[Check]) -> Verdict:
    """One clear failure refutes a claim; it holds only if every check does."""
    verdicts = {check.verdict for check in checks} or {"not run"}
    worst_first: tuple[Verdict, ...] = ("fails", "not run", "within seed noise", "holds")
    return next(verdict for verdict in worst_first if verdict in verdicts)
