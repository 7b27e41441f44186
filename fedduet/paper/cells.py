"""Filling specs with numbers."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from fedduet.paper.cell_specs import CellSpec, Key
from fedduet.paper.measures import METRICS, Metric, Results


@dataclass(frozen=True)
class Cell:
    spec: CellSpec
    values: Sequence[float]
    """One for each seed that has finished."""
    p: float = math.nan
    lead: float = math.nan
    """Of the user's method over this rival: the adjusted p-value, and the mean margin."""

    @property
    def metric(self) -> Metric:
        return METRICS[self.spec.seeds[0][0].metric]

    @property
    def missing(self) -> bool:
        return len(self.values) < len(self.spec.seeds)

    @property
    def value(self) -> float:
        """The mean over all seeds. NaN if one is missing, or the metric is undefined."""
        return math.nan if self.missing else fmean(self.values)

    @property
    def std(self) -> float:
        """The sample standard deviation. NaN for one seed."""
        return (
            math.nan if self.missing or not self.values[1:] else float(np.std(self.values, ddof=1))
        )


def fill(specs: Iterable[CellSpec], results: Results) -> list[Cell]:
    cells = []
    for spec in specs:
        values = []
        for terms in spec.seeds:
            found = [(result, term) for term in terms if (result := results.get(term.job))]
            if len(found) == len(terms):
                values.append(
                    fmean(METRICS[term.metric].read(result, term.at) for result, term in found)
                )
        cells.append(Cell(spec, values))
    return cells


def as_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    import pandas as pd  # slow to import, and a job needs none of it

    table = pd.DataFrame(
        [list(map(_field, row)) for row in rows], columns=list(header), dtype=object
    )
    return table.to_csv(index=False, lineterminator="\n").encode(errors="surrogateescape")


def _field(value: object) -> object:
    """Numbers get eight digits, NaN is left empty, and no text becomes a spreadsheet's formula."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.8g}"
    formula = isinstance(value, str) and re.match(r"[=+@]|-(?![\d.]+$)", value)
    return f"'{value}" if formula else value


def cells_csv(cells: Iterable[Cell]) -> bytes:
    cells = list(cells)
    tests = any(not math.isnan(cell.lead) for cell in cells)
    rows = ([*cell.spec.key, cell.value, cell.std, *[cell.p] * tests] for cell in cells)
    return as_csv([*Key._fields, "value", "std", *["p_holm"] * tests], rows)
