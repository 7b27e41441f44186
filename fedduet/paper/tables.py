"""The one writer of all LaTeX tables."""

from fedduet.paper.caption import caption
from fedduet.paper.cells import cells_csv, fill
from fedduet.paper.latex import template
from fedduet.paper.layout import arrange
from fedduet.paper.measures import Results
from fedduet.paper.order import Order, Section


def write(order: Order, results: Results) -> list[bytes]:
    (section,) = order.sections
    cells = fill((slot for _, slots in section.parts for slot in slots), results)
    return [as_latex(section, results, order.key).encode(), cells_csv(cells)]


def as_latex(section: Section, results: Results, key: str) -> str:
    return template("table.tex.j2").render(
        key=key,
        number=section.number,
        caption=caption(section, results),
        layouts=[arrange(part, fill(slots, results)) for part, slots in section.parts],
    )
