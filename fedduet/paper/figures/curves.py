"""Accuracy against classes learned: Figures 2, 4 and 5."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from fedduet.paper.cells import Cell, cells_csv
from fedduet.paper.figures.style import WIDTH, Drawing, band, grouped, legend
from fedduet.paper.measures import Results


def draw(cells: Sequence[Cell], results: Results) -> Drawing:
    rows, columns = (list(grouped(cells, *axes)) for axes in (["partition"], ["dataset", "tasks"]))
    panels = grouped(cells, "dataset", "tasks", "partition")
    height = 2.1 if columns[2:] else 2.9
    figure = Figure((WIDTH, 0.8 + height * len(rows)))
    grid = figure.subplots(len(rows), len(columns), squeeze=False)
    for row, line in zip(rows, grid, strict=True):
        line[0].set_ylabel("Accuracy (%)")
        for column, axes in zip(columns, line, strict=True):
            axes.set(title=f"{column}\n{row}", xlabel="Classes learned")
            axes.grid(alpha=0.25, linewidth=0.5)
            for curve in grouped(panels.get(f"{column}, {row}", ()), "arm").values():
                seen = results.read(curve[0].spec.job).record.data["classes_seen"]
                band(axes, seen, curve)
                axes.set_xticks(seen[1::2] if len(seen) > 6 else seen)
    legend(figure)
    return Drawing(figure, cells_csv(cells))
