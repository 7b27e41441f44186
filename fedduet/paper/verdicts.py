"""From margins over seeds to a verdict."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
from scipy.special import stdtrit

Verdict = Literal[
    "fails", "one seed, negative", "not run", "inconclusive", "within seed noise",
    "one seed, zero", "one seed, positive", "holds",
]  # fmt: skip
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
"""The worst first. One seed shows no noise, so it gives only the sign of a margin."""
CONFIDENCE = 0.95


class Check(NamedTuple):
    """One inequality. Its margin is positive if the claim is right, and empty if not measured."""

    text: str
    margins: Sequence[float] = ()
    """One per seed. Runs at one seed share their partition, so differences are paired."""
    control_failed: bool = False
    """The experiment has run, but could not have refuted the claim. There are then no margins."""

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
        if self.control_failed:
            return "inconclusive"
        if np.isnan(self.margin):
            return "not run"
        tied = abs(self.margin) <= self.noise + 1e-9
        if len(self.margins) == 1 and not tied:
            return "one seed, positive" if self.margin > 0 else "one seed, negative"
        if tied:
            return "one seed, zero" if len(self.margins) == 1 else "within seed noise"
        return "holds" if self.margin > 0 else "fails"


def overall(checks: Sequence[Check]) -> Verdict:
    """One clear failure refutes a claim; it holds only if every check does."""
    verdicts = {check.verdict for check in checks} or {"not run"}
    return next(verdict for verdict in VERDICTS if verdict in verdicts)
