"""An own experiment's metrics against one swept name, in bands of one standard deviation."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedduet.paper.cells import Cell, cells_csv
from fedduet.paper.figures.style import WIDTH, Drawing, band, legend
from fedduet.paper.measures import Results


def draw(cells: Sequence[Cell], results: Results) -> Drawing:
    """A row of panels for each setting, and a column for each metric."""
    lines: dict[tuple[str, str], dict[str, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        labels = cell.spec.labels
        setting = ", ".join(filter(None, (labels[a] for a in ("dataset", "partition", "tasks"))))
        metric = f"{labels['group']} {labels['metric']}".strip()
        lines[setting, metric][cell.spec.arm.label].append(cell)
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*lines, strict=True))
    figure = Figure((WIDTH if columns[1:] else 0.7 * WIDTH, 0.5 + 2.4 * len(rows)))
    grid = figure.subplots(len(rows), len(columns), squeeze=False)
    name = cells[0].spec.arm.across
    for (setting, metric), curves in lines.items():
        axes = grid[rows.index(setting), columns.index(metric)]
        axes.set(title=setting, xlabel=name, ylabel=metric)
        axes.grid(alpha=0.25, linewidth=0.5)
        places = _ticks(axes, name, [str(cell.spec.arm.point[name]) for cell in cells])
        for i, curve in enumerate(curves.values()):
            curve.sort(key=lambda cell: places[str(cell.spec.arm.point[name])])
            x = [places[str(cell.spec.arm.point[name])] for cell in curve]
            several = sum(
                other[0].spec.arm.row == curve[0].spec.arm.row for other in curves.values()
            )
            band(axes, x, curve, **({"color": f"C{i % 10}"} if several > 1 else {}))
    legend(figure)
    return Drawing(figure, cells_csv(cells))


def _ticks(axes: Axes, name: str, values: list[str]) -> dict[str, Any]:
    """Numbers stand at their values, on a logarithmic axis if they span much; all else in order."""
    places: dict[str, Any] = {value: i for i, value in enumerate(dict.fromkeys(values))}
    try:
        numbers = {value: float(value) for value in places}
    except ValueError:
        axes.tick_params("x", labelrotation=15 * (max(map(len, places)) > 12))
    else:
        places = places if name == "class_order" else numbers
    if max(places.values()) >= 20 * min(places.values()) > 0:
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.set_xticks(list(places.values()), list(places))
    return places
