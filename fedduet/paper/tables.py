"""The one writer of all LaTeX tables."""

from fedduet.paper.caption import caption
from fedduet.paper.cells import cells_csv, fill
from fedduet.paper.latex import template
from fedduet.paper.layout import arrange
from fedduet.paper.measures import Results
from fedduet.paper.output import Output, Section


def write(output: Output, results: Results) -> list[bytes]:
    (section,) = output.sections
    cells = fill((spec for _, specs in section.parts for spec in specs), results)
    return [as_latex(section, results, output.key).encode(), cells_csv(cells)]


def as_latex(section: Section, results: Results, key: str) -> str:
    return template("table.tex.j2").render(
        key=key,
        number=section.number,
        caption=caption(section, results),
        layouts=[arrange(part, fill(specs, results)) for part, specs in section.parts],
    )
