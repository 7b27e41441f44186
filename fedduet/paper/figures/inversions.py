"""The pictures that the inversion of a summary found."""

import pandas as pd
from matplotlib.figure import Figure

from fedduet.evaluation.metrics import likeness
from fedduet.paper.csv_files import cells_csv
from fedduet.paper.figures.style import WIDTH, Drawing
from fedduet.paper.frame import grouped, rows
from fedduet.paper.measures import Results


def draw(cells: pd.DataFrame, results: Results) -> Drawing:
    psnr = cells[cells["metric"] == "psnr"]
    attacks = list(map(rows, grouped(psnr, "dataset", "across", "group").values()))
    figure = Figure((WIDTH, 0.3 + 1.2 * len(attacks)))
    grid = figure.subplots(len(attacks), len(attacks[0]) + 1, squeeze=False)
    for (*line, last), steps in zip(grid, attacks, strict=True):
        for axes, cell in zip(line, steps, strict=True):
            picture, originals = results.read(cell.path).attack(cell.sources[0][0].at)
            axes.imshow(picture, interpolation="none")
            axes.set_title(f"Step {cell.labels['step']}: {cell.value:.1f} dB")
        best = max(originals, key=lambda each: likeness(picture, each[None], "psnr"))
        last.imshow(best, interpolation="none")
        last.set_title("Best match")
        label = "\n".join(steps[0].labels[axis] for axis in ("dataset", "across", "group"))
        line[0].set_ylabel(label, rotation=0, ha="right", va="center")
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    return Drawing(figure, cells_csv(cells))
