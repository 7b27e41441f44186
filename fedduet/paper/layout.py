"""Arranging cells into a header, panels and lines of plain text, which a template then sets."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from fedduet.core.errors import UserError
from fedduet.paper.cells import Cell
from fedduet.paper.significance import mark, tested
from fedduet.paper.targets import Part

DASH = "–"
Column = tuple[str, ...]
Row = Mapping[Column, Cell]


class Heading(NamedTuple):
    text: str
    first: int
    last: int
    """The columns that it spans, from 1, the labels' column included."""


class Entry(NamedTuple):
    text: str
    best: bool = False
    cell: Cell | None = None
    mark: str = ""


class Line(NamedTuple):
    label: str
    entries: list[Entry]
    ours: bool = False


class Panel(NamedTuple):
    title: str
    lines: list[Line]
    below: list[Line]
    """Reference rows or changes, under a thin rule."""


class Layout(NamedTuple):
    title: str
    corner: str
    header: list[list[Heading]]
    panels: list[Panel]


def arrange(part: Part, cells: Sequence[Cell]) -> Layout:
    grids: dict[str, dict[str, dict[Column, Cell]]] = defaultdict(lambda: defaultdict(dict))
    if any(cell.spec.ours for cell in cells):
        part, cells = replace(part, spread=True), tested(part, cells)
    for cell in cells:
        spec = cell.spec
        row = grids[spec.panel(part)][spec.labels[part.rows]]
        if row.setdefault(spec.column(part), cell).spec.job.key != spec.job.key:
            raise UserError(f"two rows are called {spec.labels[part.rows]!r}. Rename one.")
    columns = list(dict.fromkeys(cell.spec.column(part) for cell in cells))
    compared = []
    if part.delta and any(cell.spec.arm.ours for cell in cells):
        compared = columns[-1:] if part.mean else columns

    panels = [_panel(part, title, rows, columns, compared) for title, rows in grids.items()]
    if part.changes:
        _add_changes(panels, [list(rows.values()) for rows in grids.values()], columns)
    paths = [p for c in columns for p in ([c, (*c[:-1], "Δ")] if c in compared else [c])]
    return Layout(part.title, part.corner, _header(paths), panels)


def number(value: float, decimals: int, sign: str = "") -> str:
    if math.isnan(value):
        return DASH
    return f"{value:{sign}z,.{decimals}f}".replace("-", "−")


def _panel(
    part: Part, title: str, rows: Mapping[str, Row], columns: list[Column], compared: list[Column]
) -> Panel:
    specs = {label: next(iter(row.values())).spec for label, row in rows.items()}
    rivals = [row for label, row in rows.items() if not specs[label].reference]
    ours = next((row for label, row in rows.items() if specs[label].arm.ours), {})
    best = {
        c: _best([row[c] for row in rivals if c in row]) if part.bold else None for c in columns
    }
    panel = Panel(title, [], [])
    for label, row in rows.items():
        entries = []
        for column in columns:
            entries.append(_entry(row.get(column), best[column], part.spread))
            if column in compared:
                entries.append(
                    Entry(DASH) if row is ours else _difference(row[column], ours[column])
                )
        (panel.below if specs[label].reference else panel.lines).append(
            Line(label, entries, specs[label].ours and part.rows == "arm")
        )
    return panel


def _best(rivals: list[Cell]) -> float | None:
    """Values that print alike tie. Nobody wins alone, or while a rival is missing."""
    scores = [_score(cell) for cell in rivals]
    return max(scores) if scores[1:] and not any(map(math.isnan, scores)) else None


def _score(cell: Cell) -> float:
    return cell.metric.better * round(cell.value, cell.metric.decimals)


def _entry(cell: Cell | None, best: float | None, spread: bool) -> Entry:
    if cell is None:
        return Entry(DASH)
    text = number(cell.value, cell.metric.decimals)
    if spread and not math.isnan(cell.std):
        text += f" ± {number(cell.std, cell.metric.decimals)}"
    return Entry(text, not cell.spec.reference and _score(cell) == best, cell, mark(cell))


def _difference(cell: Cell, base: Cell) -> Entry:
    return Entry(number(cell.value - base.value, cell.metric.decimals, "+"))


def _add_changes(panels: list[Panel], rows: list[list[Row]], columns: list[Column]) -> None:
    def change(label: str, first: Row, last: Row) -> Line:
        return Line(label, [_difference(last[column], first[column]) for column in columns])

    for i, (panel, lines) in enumerate(zip(panels, rows, strict=True)):
        if lines[1:]:
            panel.below.append(change("Change", lines[0], lines[-1]))
        if lines[0][columns[0]].spec.labels["stage"] != "stage 1":
            panel.below.append(change("Overall change", rows[i - 1][0], lines[-1]))


def _header(paths: list[Column]) -> list[list[Heading]]:
    header = []
    for level in range(len(paths[0])):
        headings, first = [], 2
        for path, group in groupby(path[: level + 1] for path in paths):
            last = first + len(list(group)) - 1
            headings.append(Heading(path[-1], first, last))
            first = last + 1
        header.append(headings)
    return header
