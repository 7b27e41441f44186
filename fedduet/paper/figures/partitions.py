"""The picture of a scenario: clients by classes, or under a schedule clients by steps."""

from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from fedduet.paper.figures.style import RC, WIDTH
from fedduet.paper.measures import Stored

SLICES = 24
"""A client's images of one step are drawn as so many equal slices."""


def draw_partition(runs: Mapping[int, Stored]) -> Figure:
    """A strip for each seed, from any run at that seed."""
    first = next(iter(runs.values()))
    is_scheduled = first.has_array("schedule")
    if is_scheduled:
        held = {seed: class_slices(run.array("schedule")) for seed, run in runs.items()}
        most, label = first.array("schedule").shape[2] - 1, "Class"
    else:
        held = {seed: run.array("partition") for seed, run in runs.items()}
        most, label = max(counts.max() for counts in held.values()), "Images"
    with matplotlib.rc_context(RC):
        figure = Figure((WIDTH, 0.5 + 0.7 * len(held)))
        strips = figure.subplots(len(held), sharex=True, squeeze=False)[:, 0]
        for axes, (seed, values) in zip(strips, held.items(), strict=True):
            style: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest", "vmax": most}
            if is_scheduled:  # step 1 then lies around x = 1
                style["extent"] = 0.5, values.shape[1] / SLICES + 0.5, len(values) - 0.5, -0.5
            image = axes.imshow(values, "viridis" if is_scheduled else "cividis", vmin=0, **style)
            axes.set(ylabel=f"Client\n(seed {seed})", yticks=[0, len(values) - 1])
        strips[-1].set_xlabel("Step" if is_scheduled else "Class")
        strips[-1].locator_params("x", integer=True)
        figure.colorbar(image, ax=strips, label=label, pad=0.01, aspect=8 * len(held))
    return figure


def class_slices(counts: np.ndarray) -> np.ndarray:
    """From images [steps, clients, classes] to the class of each slice [clients, steps × SLICES].

    A step without images is NaN, and so is each step's last slice, which sets it off from the next.
    """
    steps, clients, _ = counts.shape
    slices = np.full((clients, steps, SLICES), np.nan)
    middles = (np.arange(SLICES - 1) + 0.5) / (SLICES - 1)
    for step, client in np.argwhere(counts.any(axis=2)):
        ends = counts[step, client].cumsum()
        slices[client, step, :-1] = np.searchsorted(ends / ends[-1], middles)
    return slices.reshape(clients, -1)
