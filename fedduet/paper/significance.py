"""Testing the user's method against each rival: paired by seed, with Holm's correction."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import stdtr

LEVEL = 0.05
UNTESTABLE = "§"


def paired_p(differences: Sequence[float]) -> float:
    """Of a two-sided t-test. NaN if the differences never vary, as when both ignore the seed."""
    mean, error = np.mean(differences), np.std(differences, ddof=1) / len(differences) ** 0.5
    if error < 1e-12:
        return math.nan
    return float(2 * stdtr(len(differences) - 1, -abs(mean) / error))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted, so that each can be compared with the level of the whole family."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)].tolist()


def tested(cells: pd.DataFrame) -> pd.DataFrame:
    """The cells, with the adjusted `p` and the mean `lead` of the user's method over each rival.

    A family of tests is one column of one panel, at one point of a sweep.
    """
    cells = cells.assign(p=math.nan, lead=math.nan)
    if not cells["ours"].any():
        return cells
    spread = cells[cells["std"].notna() & (cells["line"] == cells["arm_label"])]
    point = spread["arm"].map(lambda arm: repr(arm.point))
    for _, family in spread.groupby(["part", "panel", "column", point]):
        ours, rivals = family[family["ours"]], family[~family["ours"]]
        if len(ours) == 1 and len(rivals):
            leads = ours["better"].item() * np.subtract(
                list(ours["by_seed"]), list(rivals["by_seed"])
            )
            p_values = pd.Series([paired_p(lead) for lead in leads], rivals.index).dropna()
            cells.loc[p_values.index, "p"] = holm(p_values.tolist())
            cells.loc[rivals.index, "lead"] = leads.mean(axis=1)
    return cells


def mark(p: float, lead: float) -> str:
    if math.isnan(p) and not math.isnan(lead):
        return UNTESTABLE
    if p < LEVEL:
        return "†" if lead > 0 else "‡"
    return ""
