"""Pivoting a part's numbers into a header and panels of plain text, which a template then sets."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import pandas as pd

from fedduet.core.errors import UserError
from fedduet.paper.frame import Row, rows
from fedduet.paper.request import Section
from fedduet.paper.significance import mark
from fedduet.paper.targets import Part

DASH = "–"
Column = tuple[str, ...]
BLANK = {"text": DASH, "best": False, "mark": "", "cell": None}


class Heading(NamedTuple):
    text: str
    first: int
    last: int
    """The columns that it spans, from 1, the labels' column included."""


class Layout(NamedTuple):
    title: str
    corner: str
    header: list[list[Heading]]
    panels: dict[str, list[pd.DataFrame]]
    """By title, a block of lines, and perhaps one of references or changes below a thin rule.
    Each entry is a dictionary like BLANK."""
    ours: set[str]
    """The lines of the user's method."""


def arrange_all(section: Section, cells: pd.DataFrame) -> list[Layout]:
    parts = enumerate(part for part, _ in section.parts)
    return [_arrange(part, cells[cells["part"] == number]) for number, part in parts]


def _arrange(part: Part, cells: pd.DataFrame) -> Layout:
    places = ["panel", "line", "column"]
    clashing = cells[cells.groupby(places)["path"].transform("nunique") > 1]
    if len(clashing):
        raise UserError(f"two rows are called {clashing['line'].iloc[0]!r}. Rename one.")
    cells = cells.drop_duplicates(places)
    columns = list(cells["column"].unique())
    compared = []
    if part.delta and any(arm.ours for arm in cells["arm"]):
        compared = columns[-1:] if part.mean else columns
    paths: list[tuple[str, ...]] = []
    place = {}
    for column in columns:
        place[column] = len(paths)
        paths += [column, (*column[:-1], "Δ")] if column in compared else [column]

    entries = pd.DataFrame(
        [
            *_values(part, cells),
            *_deltas(cells, compared),
            *(_changes(cells) if part.changes else ()),
        ],
        columns=["panel", "below", "line", "column", "is_delta", "entry"],
    )
    entries["place"] = [place[column] for column in entries["column"]] + entries["is_delta"]
    panels = {
        str(title): [_pivoted(block, len(paths)) for _, block in panel.groupby("below")]
        for title, panel in entries.groupby("panel", sort=False)
    }
    ours = set(cells.loc[cells["ours"], "line"]) if part.rows == "arm" else set()
    return Layout(part.title, part.corner, _header(paths), panels, ours)


def number(value: float, decimals: int, sign: str = "") -> str:
    if math.isnan(value):
        return DASH
    return f"{value:{sign}z,.{decimals}f}".replace("-", "−")


def _pivoted(entries: pd.DataFrame, width: int) -> pd.DataFrame:
    table = entries.set_index(["line", "place"])["entry"].unstack()
    table = table.reindex(index=entries["line"].unique(), columns=range(width))
    return table.map(lambda entry: entry if isinstance(entry, dict) else BLANK)


def _values(part: Part, cells: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    """Values that print alike tie. Nobody is the best alone, or while a rival is missing."""
    scores = pd.Series([c.better * round(c.value, c.decimals) for c in rows(cells)], cells.index)
    rivals = scores[~cells["reference"]].groupby([cells["panel"], cells["column"]])
    highest = rivals.transform(
        lambda group: group.max(skipna=False) if len(group) > 1 else math.nan
    )
    is_best = scores == highest.reindex(cells.index)
    spread = part.spread or cells["ours"].any()
    for cell, best in zip(rows(cells), is_best, strict=True):
        text = number(cell.value, cell.decimals)
        if spread and not math.isnan(cell.std):
            text += f" ± {number(cell.std, cell.decimals)}"
        entry = {"text": text, "best": best and part.bold, "mark": mark(cell.p, cell.lead)}
        yield cell.panel, cell.reference, cell.line, cell.column, False, entry | {"cell": cell}


def _deltas(cells: pd.DataFrame, compared: list[Column]) -> Iterator[tuple[Any, ...]]:
    """Each line's difference from the paper's own choice."""
    bases = {(cell.panel, cell.column): cell for cell in reversed(rows(cells)) if cell.arm.ours}
    for cell in rows(cells):
        base = bases.get((cell.panel, cell.column))
        if cell.column in compared and base and base.line != cell.line:
            yield cell.panel, cell.reference, cell.line, cell.column, True, _difference(cell, base)


def _changes(cells: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    """Each panel's last line less its first, and less the first of the stage before."""
    before: dict[Column, Row] = {}
    for _, group in cells.groupby(["panel", "column"], sort=False):
        first, last = rows(group)[0], rows(group)[-1]
        if len(group) > 1:
            yield first.panel, True, "Change", first.column, False, _difference(last, first)
        if first.labels["stage"] != "stage 1":
            overall = _difference(last, before[first.column])
            yield first.panel, True, "Overall change", first.column, False, overall
        before[first.column] = first


def _difference(cell: Row, base: Row) -> dict[str, Any]:
    return BLANK | {"text": number(cell.value - base.value, cell.decimals, "+")}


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
