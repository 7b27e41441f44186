"""Expert use by task and block: Figure 7."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from fedduet.core.errors import UserError
from fedduet.paper.cells import Cell, as_csv
from fedduet.paper.figures.style import WIDTH, Drawing
from fedduet.paper.measures import Results

ACROSS = 6


def draw(cells: Sequence[Cell], results: Results) -> Drawing:
    counts = [results.read(cell.spec.job).array("final/routing") for cell in cells]
    if not counts[0].size:
        raise UserError("Figure 7 shows the parametric experts, which `pathways` has turned off.")
    lines, rows = math.ceil(counts[0].shape[1] / ACROSS), []
    figure = Figure((WIDTH, 0.3 + (0.5 + 1.5 * lines) * len(cells)))
    frames = figure.subfigures(len(cells), squeeze=False)[:, 0]
    for frame, cell, chosen in zip(frames, cells, counts, strict=True):
        shares = (
            chosen
            / chosen.sum(axis=2, keepdims=True)
            * results.read(cell.spec.job).job.settings["top_k"]
        )
        grid = frame.subplots(lines, ACROSS, sharex=True, sharey=True, squeeze=False)
        for block, axes in enumerate(grid.flat):
            if block >= shares.shape[1]:
                axes.set_visible(False)
                continue
            mesh = axes.pcolormesh(
                *map(np.arange, shares.shape[2::-2]),
                100 * shares[:, block],
                vmin=0,
                vmax=100,
                cmap="cividis",
            )
            axes.set(
                title=f"Block {block}",
                xlabel="Expert",
                ylabel="Task",
                ylim=(len(chosen) - 0.5, -0.5),
            )
            axes.locator_params(integer=True, nbins=5)
            axes.label_outer()
        frame.colorbar(mesh, ax=grid, label="Images (%)", pad=0.02)
        frame.suptitle(
            ", ".join(cell.spec.labels[axis] for axis in ("dataset", "partition", "tasks"))
        )
        rows += [
            [*cell.spec.key[1:4], *place, float(100 * v)] for place, v in np.ndenumerate(shares)
        ]
    header = ["dataset", "partition", "tasks", "task", "block", "expert", "value"]
    return Drawing(figure, as_csv(header, rows))
