"""Arranging cells into headers, panels and rows, as plain text that a template then sets."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, get_args

from fedduet.data.jobs import concentration
from fedduet.data.source import source
from fedduet.paper.cells import Cell
from fedduet.paper.order import Row
from fedduet.paper.targets import Axis, Target

METRICS = {"avg_acc": "Avg", "last_acc": "Last"}


class Heading(NamedTuple):
    text: str
    first: int
    last: int
    """The columns that it spans, from 1, the methods' column included."""


class Entry(NamedTuple):
    text: str
    best: bool


class Line(NamedTuple):
    label: str
    entries: list[Entry]


class Panel(NamedTuple):
    title: str
    lines: list[Line]
    references: list[Line]


class Layout(NamedTuple):
    header: list[list[Heading]]
    panels: list[Panel]


def arrange(target: Target, rows: Sequence[tuple[Row, Sequence[Cell]]]) -> Layout:
    outer = [axis for axis in get_args(Axis) if axis not in target.columns]
    grids = [{(_at(c, outer), _at(c, target.columns)): c for c in own} for _, own in rows]
    places, columns = (list(dict.fromkeys(keys)) for keys in zip(*grids[0], strict=True))

    header = []
    for level, axis in enumerate(target.columns):
        headings, first = [], 2
        for path, group in groupby(column[: level + 1] for column in columns):
            last = first + len(list(group)) - 1
            headings.append(Heading(_label(axis, path[-1]), first, last))
            first = last + 1
        header.append(headings)

    panels = []
    for place in places:
        table = [[grid[place, column] for column in columns] for grid in grids]
        rivals = [own for (row, _), own in zip(rows, table, strict=True) if not row.reference]
        best = dict(enumerate(max(map(_printed, c)) for c in zip(*rivals, strict=True)))
        named = [(a, v) for a, v in zip(outer, place, strict=True) if a != "metric" or places[1:]]
        panel = Panel(", ".join(_label(*pair) for pair in named), [], [])
        for (row, _), own in zip(rows, table, strict=True):
            entries = _entries(own, best if rivals[1:] and not row.reference else {}, target.spread)
            (panel.references if row.reference else panel.lines).append(Line(row.label, entries))
        panels.append(panel)
    return Layout(header, panels)


def _entries(own: Sequence[Cell], best: Mapping[int, float], spread: bool) -> list[Entry]:
    return [
        Entry(
            f"{cell.value:.2f}" + (f" ± {cell.std:.2f}" if spread and cell.std is not None else ""),
            _printed(cell) == best.get(column),
        )
        for column, cell in enumerate(own)
    ]


def _printed(cell: Cell) -> float:
    """Values that print alike tie for the bold."""
    return round(cell.value, 2)


def _at(cell: Cell, axes: Sequence[str]) -> tuple[Any, ...]:
    return tuple(getattr(cell, axis) for axis in axes)


def _label(axis: str, value: Any) -> str:
    if axis == "dataset":
        return source(value).label
    if axis == "partition":
        return "IID" if value == "iid" else f"Non-IID (β={concentration(value):g})"
    return f"T={value}" if axis == "tasks" else METRICS[value]
