"""What all figures share: each method's look, and the frame around a drawing."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedduet.paper.frame import Row, rows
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


def look(cell: Row) -> dict[str, Any]:
    spare = zlib.crc32(cell.arm.row.encode())
    colour, marker = LOOKS.get(cell.arm.row, (SPARE[spare % len(SPARE)], "1234"[spare % 4]))
    line = ":" if cell.arm.row in FULL_TUNING else "-"
    return {
        "color": colour,
        "marker": marker,
        "markersize": 3.5,
        "linestyle": "--" if cell.reference else line,
        "linewidth": 1.8 if cell.arm.ours or cell.ours else 1,
        "zorder": 3 if cell.arm.ours or cell.ours else 2,
        "label": f"{cell.arm.label} (ours)" if cell.ours else cell.arm.label,
    }


def band(axes: Axes, x: Sequence[float], cells: pd.DataFrame, **changes: Any) -> None:
    """One method's line, in a band of one standard deviation."""
    style = look(rows(cells)[0]) | changes
    mean, std = cells["value"], cells["std"]
    axes.plot(x, mean, **style)
    axes.fill_between(x, mean - std, mean + std, color=style["color"], alpha=0.15, linewidth=0)


def legend(figure: Figure) -> None:
    """One legend for all panels, below them."""
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    handles = {label: handle for pair in pairs for handle, label in pair}
    columns = 5 if figure.get_figwidth() >= WIDTH else 3
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=columns, handlelength=2.8
    )
