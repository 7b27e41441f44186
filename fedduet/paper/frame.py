"""From records to one tidy frame of numbers. Every table, figure and verdict reads that frame."""

from collections.abc import Iterator
from math import nan
from typing import Any

import pandas as pd

from fedduet.paper.measures import METRICS, Results
from fedduet.paper.request import Section
from fedduet.paper.significance import tested

AXES = ("dataset", "partition", "tasks", "arm", "across", "group", "step", "metric")
Row = Any
"""A row of the frame, as `itertuples` gives it."""


def numbers(section: Section, results: Results) -> pd.DataFrame:
    """A row for each cell of the section.

    Its columns are the fields of the `Cell` and its `Key`, and for each axis an AXIS_label, and:

    part                 the number of its part in the section
    panel, line, column  its place in that part's table
    path                 its first file
    better, decimals     those of its `Metric`
    by_seed              its value at each seed that has finished
    missing              whether a seed has not
    value, std           the mean and the sample deviation; NaN if it is missing or undefined
    p, lead              see `significance.tested`
    """
    cells = pd.DataFrame(_described(section))
    readings = pd.DataFrame(_readings(section, results), columns=["cell", "seed", "found", "value"])
    seeds = readings.groupby(["cell", "seed"])
    by_seed = seeds["value"].mean(skipna=False)[seeds["found"].all()].groupby("cell").agg(list)
    cells["by_seed"] = [by_seed.get(cell, []) for cell in cells.index]
    cells["missing"] = cells["by_seed"].map(len) < cells["sources"].map(len)
    whole = cells.loc[~cells["missing"], "by_seed"].explode().astype(float).groupby(level=0)
    return tested(cells.assign(value=whole.mean(skipna=False), std=whole.std(skipna=False)))


def rows(cells: pd.DataFrame) -> list[Row]:
    return list(cells.itertuples())


def grouped(cells: pd.DataFrame, *axes: str) -> dict[str, pd.DataFrame]:
    """By their labels on these axes, in the order of their first appearance."""
    groups = cells.groupby([f"{axis}_label" for axis in axes], sort=False)
    return {
        ", ".join(dict.fromkeys(map(str, filter(None, labels)))): group for labels, group in groups
    }


def _described(section: Section) -> Iterator[dict[str, Any]]:
    for number, (part, cells) in enumerate(section.parts):
        for cell in cells:
            first = cell.sources[0][0]
            yield {
                **vars(cell),
                **cell.key._asdict(),
                **{f"{axis}_label": cell.labels.get(axis, "") for axis in AXES},
                "part": number,
                "panel": part.panel(cell.labels),
                "line": cell.labels[part.rows],
                "column": tuple(cell.labels.get(axis, "") for axis in part.columns),
                "path": first.path,
                "better": METRICS[first.metric].better,
                "decimals": METRICS[first.metric].decimals,
            }


def _readings(section: Section, results: Results) -> Iterator[tuple[int, int, bool, float]]:
    """One for each file behind each seed of each cell."""
    for number, cell in enumerate(section.cells):
        for seed, sources in enumerate(cell.sources):
            for path, metric, at in sources:
                found = results.has(path)
                value = METRICS[metric].read(results.read(path), at) if found else nan
                yield number, seed, found, value
