"""Accuracy against classes learned: Figures 2, 4 and 5."""

import pandas as pd
from matplotlib.figure import Figure

from fedduet.paper.csv_files import cells_csv
from fedduet.paper.figures.style import WIDTH, Drawing, band, legend
from fedduet.paper.frame import grouped
from fedduet.paper.measures import Results


def draw(cells: pd.DataFrame, results: Results) -> Drawing:
    partitions, settings = grouped(cells, "partition"), grouped(cells, "dataset", "tasks")
    height = 2.1 if len(settings) > 2 else 2.9
    figure = Figure((WIDTH, 0.8 + height * len(partitions)))
    grid = figure.subplots(len(partitions), len(settings), squeeze=False)
    for partition, line in zip(partitions, grid, strict=True):
        line[0].set_ylabel("Accuracy (%)")
        for (setting, panel), axes in zip(settings.items(), line, strict=True):
            axes.set(title=f"{setting}\n{partition}", xlabel="Classes learned")
            axes.grid(alpha=0.25, linewidth=0.5)
            for curve in grouped(panel[panel["partition_label"] == partition], "arm").values():
                seen = results.read(curve["path"].iloc[0]).record.data["classes_seen"]
                band(axes, seen, curve)
                axes.set_xticks(seen[1::2] if len(seen) > 6 else seen)
    legend(figure)
    return Drawing(figure, cells_csv(cells))
