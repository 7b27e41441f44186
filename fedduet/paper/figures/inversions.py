"""The pictures that the inversion of a summary found."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedduet.evaluation.jobs import FORMAT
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
        stored = results.read(steps[0].path)
        arrays = FORMAT.read_arrays(stored.path)
        for axes, cell in zip(line, steps, strict=True):
            attack, step, _ = cell.sources[0][0].at
            _show(axes, arrays.get("pictures"), (attack, step))
            axes.set_title(f"Step {cell.labels['step']}: {cell.value:.1f} dB")
        best = stored.scores(steps[-1].sources[0][0].at, "psnr").argmax()
        _show(last, arrays.get("originals"), (int(best),))
        last.set_title("Best match")
        label = "\n".join(steps[0].labels[axis] for axis in ("dataset", "across", "group"))
        line[0].set_ylabel(label, rotation=0, ha="right", va="center")
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    return Drawing(figure, cells_csv(cells))


def _show(axes: Axes, images: np.ndarray | None, place: tuple[int, ...]) -> None:
    if images is None:
        axes.text(0.5, 0.5, "Left out of\nthe bundle", ha="center", va="center")
    else:
        axes.imshow(images[place], interpolation="none")
