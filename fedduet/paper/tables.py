"""The one writer of all LaTeX tables."""

from itertools import zip_longest

from fedduet.paper.caption import caption_for_latex
from fedduet.paper.cells import cells_csv, fill
from fedduet.paper.latex import Verbatim, template
from fedduet.paper.layout import Layout, arrange
from fedduet.paper.measures import Results
from fedduet.paper.output import Output, Section
from fedduet.paper.significance import tested

COLUMN = 60
"""The characters that fit in one column of a two-column paper. A wider table spans both."""


def write(output: Output, results: Results) -> list[bytes]:
    (section,) = output.sections
    cells = [cell for part, specs in section.parts for cell in tested(part, fill(specs, results))]
    return [as_latex(section, results, output.key).encode(), cells_csv(cells)]


def as_latex(section: Section, results: Results, key: str) -> str:
    caption, comment = caption_for_latex(section, results)
    layouts = [arrange(part, fill(specs, results)) for part, specs in section.parts]
    return template("table.tex.j2").render(
        key=key,
        number=section.number,
        caption=caption,
        comment=comment,
        name=Verbatim(section.name * (section.name in section.plan.config.experiments)),
        layouts=layouts,
        wide=any(_characters(layout) > COLUMN for layout in layouts),
    )


def _characters(layout: Layout) -> int:
    """About how wide a table is. The space between two columns counts as two characters."""
    lines = [line for panel in layout.panels for line in (*panel.lines, *panel.below)]
    rows = [[line.label, *(entry.text for entry in line.entries)] for line in lines]
    rows.append([layout.corner, *(heading.text for heading in layout.header[-1])])
    body = sum(max(map(len, column)) + 2 for column in zip_longest(*rows, fillvalue=""))
    labels = max(len(row[0]) for row in rows)
    headers = (labels + sum(len(heading.text) + 2 for heading in level) for level in layout.header)
    return max(body, *headers)
