"""Expert use by task and block: Figure 7."""

import math

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fedduet.core.errors import UserError
from fedduet.paper.csv_files import as_csv
from fedduet.paper.figures.style import WIDTH, Drawing
from fedduet.paper.frame import rows
from fedduet.paper.measures import Results

ACROSS = 6


def draw(cells: pd.DataFrame, results: Results) -> Drawing:
    counts = [results.read(cell.path).array("final/routing") for cell in rows(cells)]
    if not counts[0].size:
        raise UserError("Figure 7 shows the parametric experts, which `pathways` has turned off.")
    lines, table = math.ceil(counts[0].shape[1] / ACROSS), []
    figure = Figure((WIDTH, 0.3 + (0.5 + 1.5 * lines) * len(cells)))
    frames = figure.subfigures(len(cells), squeeze=False)[:, 0]
    for frame, cell, chosen in zip(frames, rows(cells), counts, strict=True):
        top_k = results.read(cell.path).job.settings["top_k"]
        shares = top_k * chosen / chosen.sum(axis=2, keepdims=True)
        tasks, blocks, experts = shares.shape
        grid = frame.subplots(lines, ACROSS, sharex=True, sharey=True, squeeze=False)
        for block, axes in enumerate(grid.flat):
            if block >= blocks:
                axes.set_visible(False)
                continue
            mesh = axes.pcolormesh(
                np.arange(experts),
                np.arange(tasks),
                100 * shares[:, block],
                vmin=0,
                vmax=100,
                cmap="cividis",
            )
            axes.set(title=f"Block {block}", xlabel="Expert", ylabel="Task")
            axes.set_ylim(tasks - 0.5, -0.5)
            axes.locator_params(integer=True, nbins=5)
            axes.label_outer()
        frame.colorbar(mesh, ax=grid, label="Images (%)", pad=0.02)
        frame.suptitle(", ".join(cell.labels[axis] for axis in ("dataset", "partition", "tasks")))
        table += [[*cell.key[1:4], *place, float(100 * v)] for place, v in np.ndenumerate(shares)]
    header = ["dataset", "partition", "tasks", "task", "block", "expert", "value"]
    return Drawing(figure, as_csv(header, table))
