"""The one writer of all LaTeX tables."""

from fedduet.paper.caption import caption_for_latex
from fedduet.paper.cells import cells_csv, fill
from fedduet.paper.latex import Verbatim, template
from fedduet.paper.layout import arrange
from fedduet.paper.measures import Results
from fedduet.paper.output import Output, Section
from fedduet.paper.significance import tested


def write(output: Output, results: Results) -> list[bytes]:
    (section,) = output.sections
    cells = [cell for part, specs in section.parts for cell in tested(part, fill(specs, results))]
    return [as_latex(section, results, output.key).encode(), cells_csv(cells)]


def as_latex(section: Section, results: Results, key: str) -> str:
    caption, comment = caption_for_latex(section, results)
    return template("table.tex.j2").render(
        key=key,
        number=section.number,
        caption=caption,
        comment=comment,
        name=Verbatim(section.name * (section.name in section.plan.config.experiments)),
        layouts=[arrange(part, fill(specs, results)) for part, specs in section.parts],
    )
