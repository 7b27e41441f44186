"""Stability and plasticity, utility, traffic and memory: Figure 3."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedduet.paper.csv_files import cells_csv
from fedduet.paper.figures.style import WIDTH, Drawing, band, legend, look
from fedduet.paper.frame import Row, grouped, rows
from fedduet.paper.measures import Results


def draw(cells: pd.DataFrame, results: Results) -> Drawing:
    settings = grouped(cells, "dataset", "partition", "tasks")
    figure = Figure((WIDTH, 0.8 + 5.6 * len(settings)))
    grid = figure.subplots(2 * len(settings), 2).reshape(-1, 4)
    for (setting, of_method), (a, b, c, d) in zip(settings.items(), grid, strict=True):
        arms = [grouped(row, "metric") for row in grouped(of_method, "arm").values()]
        for arm in arms:
            (x,), (y,), utility = rows(arm["Stability"]), rows(arm["Plasticity"]), arm["Utility"]
            style = look(x) | {"linestyle": "", "markersize": 6, "label": None}
            a.errorbar(x.value, y.value, np.nan_to_num(y.std), np.nan_to_num(x.std), **style)
            band(b, [cell.sources[0][0].at for cell in rows(utility)], utility)
        a.set(title=f"(a) {setting}", xlabel="Stability (%)", ylabel="Plasticity (%)")
        b.set(title="(b) Utility", xlabel="ζ, the weight on stability", ylabel="Utility (%)")
        _bars(c, rows(of_method[of_method["metric"] == "traffic_mb"]), log=True)
        c.set(title="(c) Traffic", xlabel="MB, log scale")
        memory = rows(of_method[of_method["metric"] == "memory_mib"])
        kinds = {results.read(cell.path).record.memory["kind"] for cell in memory}
        _bars(d, memory, log=False)
        d.set(title="(d) Added memory", xlabel=f"MiB ({', '.join(sorted(kinds))})")
    legend(figure)
    return Drawing(figure, cells_csv(cells))


def _bars(axes: Axes, cells: list[Row], log: bool) -> None:
    values, spreads = np.array([(cell.value, cell.std) for cell in cells]).T
    colours, places = [look(cell)["color"] for cell in cells], range(len(cells))
    axes.barh(places, values, xerr=np.nan_to_num(spreads), color=colours, error_kw={"lw": 0.7})
    if log and values.any():
        axes.set_xscale("log")
        axes.set_xlim(values[values > 0].min() / 3, values.max() * 8)
        axes.xaxis.set_major_formatter("{x:,.10g}")
        axes.minorticks_off()
    else:
        axes.margins(x=0.18)
    for place, value, spread in zip(places, values, np.nan_to_num(spreads), strict=True):
        text = f"{value:,.0f}" if value >= 10 else f"{value:.2f}"
        if value == 0:
            text = "none"
        end = max(value + spread, axes.get_xlim()[0])
        axes.annotate(text, (end, place), (2, 0), textcoords="offset points", va="center", size=7)
    axes.set_yticks(places, [cell.arm.label for cell in cells])
    axes.invert_yaxis()
