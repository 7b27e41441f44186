"""What all figures share: each method's look, and the frame around a drawing."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedduet.paper.cell_specs import CellSpec
from fedduet.paper.cells import Cell
from fedduet.plugins.registry import FULL_TUNING

WIDTH = 7.0
RC: Any = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,
    "text.parse_math": False,  # a label with dollar signs stays text
}
# Okabe and Ito's and Paul Tol's colour-blind-safe colours. No fifteen colours can all be told
# apart, so each method also has a marker, and each family a line style.
LOOKS = {
    "fedavg": ("#56B4E9", "v"),
    "fedprox": ("#0072B2", "^"),
    "fed_ewc": ("#009E73", "<"),
    "fed_lwf": ("#E69F00", ">"),
    "fedweit": ("#332288", "s"),
    "fedknow": ("#44AA99", "D"),
    "fedclip": ("#117733", "P"),
    "fed_cprompt": ("#999933", "X"),
    "powder": ("#AA4499", "p"),
    "pfedmoap": ("#DDCC77", "h"),
    "moafcl": ("#882255", "d"),
    "fedduet": ("#D55E00", "o"),
    "fedduet:released": ("#EE3377", "8"),
    "zeroshot": ("#000000", "x"),
    "local_only": ("#999999", "+"),
    "fed_ridge": ("#555555", "*"),
    "fed_moments": ("#CC3311", "H"),
}
SPARE = ("#CC79A7", "#6699CC", "#EE99AA", "#997700", "#004488")


class Drawing(NamedTuple):
    figure: Figure
    csv: bytes


def look(spec: CellSpec) -> dict[str, Any]:
    spare = zlib.crc32(spec.arm.row.encode())
    colour, marker = LOOKS.get(spec.arm.row, (SPARE[spare % len(SPARE)], "1234"[spare % 4]))
    return {
        "color": colour,
        "marker": marker,
        "markersize": 3.5,
        "linestyle": "--" if spec.reference else ":" if spec.arm.row in FULL_TUNING else "-",
        "linewidth": 1.8 if spec.arm.ours or spec.ours else 1,
        "zorder": 3 if spec.arm.ours or spec.ours else 2,
        "label": spec.arm.label + " (ours)" * spec.ours,
    }


def grouped(cells: Iterable[Cell], *axes: str) -> dict[str, list[Cell]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[", ".join(cell.spec.labels[axis] for axis in axes)].append(cell)
    return groups


def band(axes: Axes, x: Sequence[float], cells: Sequence[Cell], **changes: Any) -> None:
    """One method's line, in a band of one standard deviation."""
    style = look(cells[0].spec) | changes
    mean, std = np.array([(cell.value, cell.std) for cell in cells]).T
    axes.plot(x, mean, **style)
    axes.fill_between(x, mean - std, mean + std, color=style["color"], alpha=0.15, linewidth=0)


def legend(figure: Figure) -> None:
    """One legend for all panels, below them."""
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    handles = {label: handle for pair in pairs for handle, label in pair}
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5, handlelength=2.8)
