"""An own experiment's metrics against one swept name, in bands of one standard deviation."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedduet.paper.csv_files import cells_csv
from fedduet.paper.figures.style import WIDTH, Drawing, band, legend
from fedduet.paper.frame import grouped
from fedduet.paper.measures import Results


def draw(cells: pd.DataFrame, results: Results) -> Drawing:
    """A row of panels for each setting, and a column for each metric."""
    settings = grouped(cells, "dataset", "partition", "tasks")
    metrics = list(grouped(cells, "group", "metric"))
    figure = Figure((WIDTH if metrics[1:] else 0.7 * WIDTH, 0.5 + 2.4 * len(settings)))
    grid = figure.subplots(len(settings), len(metrics), squeeze=False)
    name = cells["across_label"].iloc[0]
    for (setting, of_setting), line in zip(settings.items(), grid, strict=True):
        for metric, panel in grouped(of_setting, "group", "metric").items():
            axes = line[metrics.index(metric)]
            axes.set(title=setting, xlabel=name, ylabel=metric)
            axes.grid(alpha=0.25, linewidth=0.5)
            places = _ticks(axes, name, [str(arm.point[name]) for arm in cells["arm"]])
            panel = panel.assign(x=[places[str(arm.point[name])] for arm in panel["arm"]])
            curves = list(grouped(panel, "arm").values())
            methods = [curve["arm"].iloc[0].row for curve in curves]
            for i, curve in enumerate(curve.sort_values("x") for curve in curves):
                # Several lines of one method cannot all have its colour.
                colour = {"color": f"C{i % 10}"} if methods.count(methods[i]) > 1 else {}
                band(axes, list(curve["x"]), curve, **colour)
    legend(figure)
    return Drawing(figure, cells_csv(cells))


def _ticks(axes: Axes, name: str, values: list[str]) -> dict[str, Any]:
    """Numbers stand at their values, on a logarithmic axis if they span much; all else in order."""
    places: dict[str, Any] = {value: i for i, value in enumerate(dict.fromkeys(values))}
    try:
        numbers = {value: float(value) for value in places}
    except ValueError:
        axes.tick_params("x", labelrotation=15 if max(map(len, places)) > 12 else 0)
    else:
        places = places if name == "class_order" else numbers
    if max(places.values()) >= 20 * min(places.values()) > 0:
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.set_xticks(list(places.values()), list(places))
    return places
