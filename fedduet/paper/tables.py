"""The one writer of all LaTeX tables."""

import pandas as pd

from fedduet.paper import caption
from fedduet.paper.csv_files import cells_csv
from fedduet.paper.frame import numbers
from fedduet.paper.latex import Verbatim, template
from fedduet.paper.layout import Layout, arrange_all
from fedduet.paper.measures import Results
from fedduet.paper.request import Request, Section

COLUMN = 60
"""The characters that fit in one column of a two-column paper. A wider table spans both."""


def write(request: Request, results: Results) -> list[bytes]:
    (section,) = request.sections
    cells = numbers(section, results)
    return [as_latex(section, cells, results, request.key).encode(), cells_csv(cells)]


def as_latex(section: Section, cells: pd.DataFrame, results: Results, key: str) -> str:
    layouts = arrange_all(section, cells)
    return template("table.tex.j2").render(
        key=key,
        number=section.number,
        name=Verbatim(section.name if section.is_own else ""),
        layouts=layouts,
        wide=any(_characters(layout) > COLUMN for layout in layouts),
        **caption.as_latex(section, caption.describe(section, cells, results)),
    )


def _characters(layout: Layout) -> int:
    """About how wide a table is. The space between two columns counts as two characters."""
    body = pd.concat(block for blocks in layout.panels.values() for block in blocks)
    labels = max(map(len, [layout.corner, *body.index]))
    entries = body.map(lambda entry: len(entry["text"])).max()
    widths = [max(len(h.text), n) for h, n in zip(layout.header[-1], entries, strict=False)]
    headers = [[len(heading.text) for heading in level] for level in layout.header]
    return labels + max(sum(lengths) + 2 * len(lengths) for lengths in (widths, *headers))
