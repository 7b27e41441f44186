"""The client-by-class picture of a partition."""

from collections.abc import Mapping

import matplotlib
from matplotlib.figure import Figure

from fedduet.paper.figures.style import RC, WIDTH
from fedduet.paper.measures import Stored


def draw_partition(runs: Mapping[int, Stored]) -> Figure:
    """A strip for each seed, from any run at that seed."""
    held = {seed: run.array("partition") for seed, run in runs.items()}
    most = max(counts.max() for counts in held.values())
    with matplotlib.rc_context(RC):
        figure = Figure((WIDTH, 0.5 + 0.7 * len(held)))
        strips = figure.subplots(len(held), sharex=True, squeeze=False)[:, 0]
        for axes, (seed, counts) in zip(strips, held.items(), strict=True):
            image = axes.imshow(
                counts, "cividis", aspect="auto", interpolation="nearest", vmin=0, vmax=most
            )
            axes.set(ylabel=f"Client\n(seed {seed})", yticks=[0, len(counts) - 1])
        strips[-1].set_xlabel("Class")
        strips[-1].locator_params("x", integer=True)
        figure.colorbar(image, ax=strips, label="Images", pad=0.01, aspect=8 * len(held))
    return figure
