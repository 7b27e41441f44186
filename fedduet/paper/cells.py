"""Filling slots with numbers."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from fedduet.paper.measures import METRICS, Metric, Results
from fedduet.paper.slots import Key, Slot


@dataclass(frozen=True)
class Cell:
    slot: Slot
    values: Sequence[float]
    """One for each seed that has finished."""

    @property
    def metric(self) -> Metric:
        return METRICS[self.slot.seeds[0][0].metric]

    @property
    def missing(self) -> bool:
        return len(self.values) < len(self.slot.seeds)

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


def fill(slots: Iterable[Slot], results: Results) -> list[Cell]:
    cells = []
    for slot in slots:
        values = []
        for terms in slot.seeds:
            found = [(own, term) for term in terms if (own := results.get(term.job))]
            if len(found) == len(terms):
                values.append(fmean(METRICS[term.metric].read(own, term.at) for own, term in found))
        cells.append(Cell(slot, values))
    return cells


def as_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_field, row) for row in rows)
    return text.getvalue().encode(errors="surrogateescape")


def _field(value: object) -> object:
    """Numbers get eight digits, NaN is left empty, and no text becomes a spreadsheet's formula."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.8g}"
    formula = isinstance(value, str) and re.match(r"[=+@]|-(?![\d.]+$)", value)
    return f"'{value}" if formula else value


def cells_csv(cells: Iterable[Cell]) -> bytes:
    return as_csv([*Key._fields, "value", "std"], ([*c.slot.key, c.value, c.std] for c in cells))
