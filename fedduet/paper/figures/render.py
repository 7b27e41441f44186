"""Drawing a figure, and saving it."""

import io

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from fedduet.paper.caption import describe
from fedduet.paper.figures import curves, embedding, experts, inversions, lines, points, tradeoff
from fedduet.paper.figures.style import RC, Drawing
from fedduet.paper.frame import numbers
from fedduet.paper.measures import Results
from fedduet.paper.request import Request, Section

DRAWINGS = {
    "curves": curves.draw,
    "embedding": embedding.draw,
    "experts": experts.draw,
    "inversions": inversions.draw,
    "lines": lines.draw,
    "points": points.draw,
    "tradeoff": tradeoff.draw,
}


def write(request: Request, results: Results) -> list[bytes]:
    (section,) = request.sections
    figure, data = draw(section, numbers(section, results), results)
    return [saved(figure, "pdf", request.key), saved(figure, "png", request.key), data]


def draw(section: Section, cells: pd.DataFrame, results: Results) -> Drawing:
    """Cells whose runs are missing from partial `results` are left out."""
    with matplotlib.rc_context(RC):
        drawing = DRAWINGS[section.drawing](cells[~cells["missing"]], results)
        if not section.comparable:  # a figure travels without its caption
            warning = describe(section, cells, results).not_comparable
            drawing.figure.set_label(warning)
            if not section.setting.note_in_comment:
                drawing.figure.suptitle(warning, fontsize=7, color="#555555", wrap=True)
    return drawing


def saved(figure: Figure, kind: str, key: str = "") -> bytes:
    metadata = {"Keywords": f"fedduet {key}"} | ({"CreationDate": None} if kind == "pdf" else {})
    metadata |= {"Subject": str(figure.get_label())} if figure.get_label() else {}
    with matplotlib.rc_context(RC):
        content = io.BytesIO()
        figure.savefig(content, format=kind, dpi=160, metadata=metadata)
    return content.getvalue()
