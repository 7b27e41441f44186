"""Drawing a figure, and saving it."""

import io

import matplotlib
from matplotlib.figure import Figure

from fedduet.paper.caption import comparable, not_comparable
from fedduet.paper.cells import fill
from fedduet.paper.figures import curves, embedding, experts, inversions, lines, tradeoff
from fedduet.paper.figures.style import RC, Drawing
from fedduet.paper.measures import Results
from fedduet.paper.output import Output, Section

DRAWINGS = {
    "curves": curves.draw,
    "embedding": embedding.draw,
    "experts": experts.draw,
    "inversions": inversions.draw,
    "lines": lines.draw,
    "tradeoff": tradeoff.draw,
}


def write(output: Output, results: Results) -> list[bytes]:
    figure, data = draw(output.sections[0], results)
    return [saved(figure, "pdf", output.key), saved(figure, "png", output.key), data]


def draw(section: Section, results: Results) -> Drawing:
    """Cells whose runs are missing from partial `results` are left out."""
    cells = fill((spec for _, specs in section.parts for spec in specs), results)
    with matplotlib.rc_context(RC):
        drawing = DRAWINGS[section.target.drawing]([c for c in cells if not c.missing], results)
        if not comparable(section):  # a figure travels without its caption
            drawing.figure.set_label(not_comparable(section))
            if section.plan.config.comparison_note == "caption":
                drawing.figure.suptitle(not_comparable(section), fontsize=7, color="#555555")
    return drawing


def saved(figure: Figure, kind: str, key: str = "") -> bytes:
    metadata = {"Keywords": f"fedduet {key}"} | ({"CreationDate": None} if kind == "pdf" else {})
    metadata |= {"Subject": str(figure.get_label())} if figure.get_label() else {}
    with matplotlib.rc_context(RC):
        figure.savefig(content := io.BytesIO(), format=kind, dpi=160, metadata=metadata)
    return content.getvalue()
