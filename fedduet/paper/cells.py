"""From run records to a table's numbers."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from fedduet.evaluation.metrics import accuracies
from fedduet.federation.record import Record


class Cell(NamedTuple):
    """One line of a table's CSV file: a mean over seeds."""

    dataset: str
    partition: str
    tasks: int
    method: str
    variant: str
    metric: str
    value: float
    std: float | None
    """The sample standard deviation. One seed has none."""


def cells(
    method: str, variant: str, records: Iterable[Record], metrics: Sequence[str]
) -> list[Cell]:
    seeds = defaultdict(list)
    for record in records:
        split, scores = record.run["partition"], accuracies(record.counts)
        setting = (record.run["data"]["name"], split["scheme"], split["tasks"])
        for metric in metrics:
            seeds[*setting, method, variant, metric].append(scores[metric])
    return [
        Cell(*where, value=fmean(values), std=stdev(values) if len(values) > 1 else None)
        for where, values in seeds.items()
    ]


def as_csv(table: str, lines: Iterable[Cell]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["table", *Cell._fields])
    for *where, value, std in lines:
        writer.writerow([table, *where, f"{value:.4f}", "" if std is None else f"{std:.4f}"])
    return text.getvalue()
