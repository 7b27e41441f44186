"""Testing the user's method against each rival: paired by seed, with Holm's correction."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import stdtr

from fedduet.paper.cells import Cell
from fedduet.paper.targets import Part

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


def tested(part: Part, cells: Sequence[Cell]) -> list[Cell]:
    """The cells, with `p` and `lead` for the rivals. A family is one column of one panel, at one
    point of a sweep."""
    families, found = defaultdict(list), list(cells)
    for i, cell in enumerate(cells):
        if part.rows == "arm" and not np.isnan(cell.std):
            spec = cell.spec
            families[spec.panel(part), spec.column(part), repr(spec.arm.point)].append(i)
    for family in families.values():
        if len(ours := [cells[i] for i in family if cells[i].spec.ours]) != 1:
            continue
        rivals = [i for i in family if not cells[i].spec.ours]
        leads = [
            ours[0].metric.better * np.subtract(ours[0].values, cells[i].values) for i in rivals
        ]
        p_values = np.array([paired_p(lead.tolist()) for lead in leads])
        testable = ~np.isnan(p_values)
        p_values[testable] = holm(p_values[testable].tolist())
        for i, lead, p in zip(rivals, leads, p_values.tolist(), strict=True):
            found[i] = replace(cells[i], p=p, lead=float(lead.mean()))
    return found


def is_untestable(cell: Cell) -> bool:
    return math.isnan(cell.p) and not math.isnan(cell.lead)


def mark(cell: Cell) -> str:
    if is_untestable(cell):
        return UNTESTABLE
    if cell.p < LEVEL:
        return "†" if cell.lead > 0 else "‡"
    return ""
