"""The client-by-class picture of a partition."""

from collections.abc import Mapping

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from fedduet.paper.figures.style import RC, WIDTH
from fedduet.paper.measures import Stored


def draw_partition(runs: Mapping[int, Stored]) -> Figure:
    """A strip for each seed, from any run at that seed. A schedule's steps stand side by side."""
    held = {seed: _by_step(run) for seed, run in runs.items()}
    most = max(counts.max() for counts in held.values())
    with matplotlib.rc_context(RC):
        figure = Figure((WIDTH, 0.5 + 0.7 * len(held)))
        strips = figure.subplots(len(held), sharex=True, squeeze=False)[:, 0]
        for axes, (seed, by_step) in zip(strips, held.items(), strict=True):
            counts, (steps, _, classes) = np.hstack(list(by_step)), by_step.shape
            image = axes.imshow(
                counts, "cividis", aspect="auto", interpolation="nearest", vmin=0, vmax=most
            )
            axes.set(ylabel=f"Client\n(seed {seed})", yticks=[0, len(counts) - 1])
            for step in range(1, steps):
                axes.axvline(step * classes - 0.5, color="white", linewidth=0.8)
        if steps > 1:
            strips[-1].set_xlabel("Step, and within it the classes")
            strips[-1].set_xticks((np.arange(steps) + 0.5) * classes, np.arange(steps) + 1)
        else:
            strips[-1].set_xlabel("Class")
            strips[-1].locator_params("x", integer=True)
        figure.colorbar(image, ax=strips, label="Images", pad=0.01, aspect=8 * len(held))
    return figure


def _by_step(run: Stored) -> np.ndarray:
    """Training images [steps, clients, classes]. Without a schedule, one picture holds them all."""
    return run.array("schedule") if run.has_array("schedule") else run.array("partition")[None]
