"""An own experiment's metrics against its first one, such as accuracy against traffic."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedduet.paper.csv_files import cells_csv
from fedduet.paper.figures.style import WIDTH, Drawing, legend, look
from fedduet.paper.frame import grouped, rows
from fedduet.paper.measures import Results


def draw(cells: pd.DataFrame, results: Results) -> Drawing:
    """A row of panels for each setting, and a column for each further metric.

    A line joins the points of one method's sweep. Bars are one standard deviation.
    """
    settings = grouped(cells, "dataset", "partition", "tasks")
    across, *metrics = grouped(cells, "group", "metric")
    figure = Figure((WIDTH if metrics[1:] else 0.7 * WIDTH, 0.7 + 2.4 * len(settings)))
    grid = figure.subplots(len(settings), len(metrics), squeeze=False)
    for (setting, of_setting), line in zip(settings.items(), grid, strict=True):
        by_metric = grouped(of_setting, "group", "metric")
        for axes, metric in zip(line, metrics, strict=True):
            axes.set(title=setting, xlabel=across, ylabel=metric)
            axes.grid(alpha=0.25, linewidth=0.5)
            _draw_points(axes, by_metric[across], by_metric[metric])
    legend(figure)
    return Drawing(figure, cells_csv(cells))


def _draw_points(axes: Axes, xs: pd.DataFrame, ys: pd.DataFrame) -> None:
    last: dict[str, tuple[float, float]] = {}
    for x, y in zip(rows(xs), rows(ys), strict=True):
        style: dict[str, Any] = look(y) | {"linestyle": "", "markersize": 6}
        if point := ", ".join(f"{name}={value}" for name, value in y.arm.point.items()):
            style["label"] = style["label"].replace(f", {point}", "")
            axes.annotate(point, (x.value, y.value), (4, 4), textcoords="offset points", size=6)
        axes.plot(x.value, y.value, **style)
        bars = np.nan_to_num(y.std), np.nan_to_num(x.std)
        axes.errorbar(x.value, y.value, *bars, fmt="none", color=style["color"], linewidth=0.7)
        if y.arm.row in last:
            ends = zip(last[y.arm.row], (x.value, y.value), strict=True)
            axes.plot(*ends, color=style["color"], linewidth=0.7)
        last[y.arm.row] = x.value, y.value
    values = xs["value"].dropna()
    positive = values[values > 0]
    if len(positive) and values.min() >= 0 and positive.max() >= 20 * positive.min():
        # This scale is logarithmic, but still has a place for a method that sends nothing.
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())))
        axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.margins(0.08)
