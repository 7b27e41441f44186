"""The vocabulary in which experiments.py declares the paper's tables and figures."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fedduet.backbone.jobs import Compression

Axis = Literal["dataset", "partition", "tasks", "arm", "across", "group", "metric", "step"]

PANEL_AXES = ("dataset", "partition", "tasks", "stage")
REFERENCES = ("zeroshot", "local_only", "fed_ridge", "fed_moments")
RIVALS = ("stsa", "lorm")
"""Later methods, which have rows only where `methods` names them."""
READINGS = ("fedduet", "fedduet:released")
"""The paper's text and its authors' code are two methods."""


@dataclass(frozen=True)
class Arm:
    """One method under one group of settings."""

    label: str
    variant: str = ""
    """Its name in CSV files, as in reported.csv."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    ours: bool = False
    """The paper's own choice, from which Δ is measured."""
    across: str = ""
    """A second label, for a sweep that fills a grid. In an own plot, the x axis's name."""
    row: str = "fedduet"
    """METHOD or METHOD:VARIANT."""
    keys: Mapping[str, Any] = field(default_factory=dict)
    """Keys of the configuration that it replaces."""
    point: Mapping[str, Any] = field(default_factory=dict)
    """Its values in an own experiment's sweep."""
    compression: Compression | None = None
    """In place of the part's."""


@dataclass(frozen=True)
class Part:
    """A table, a sub-table or a figure's data. The defaults are the paper's default setting."""

    id: str
    metrics: tuple[str, ...] = ("avg_acc",)
    methods: tuple[str, ...] = ()
    """The methods compared. Added methods and the references follow; `methods` replaces all."""
    arms: tuple[Arm, ...] = ()
    """Fed-Duet's own variations, which no configuration replaces."""
    follows_reading: bool = True
    """`methods` chooses which Fed-Duet the arms vary."""
    datasets: tuple[str, ...] = ("cifar100",)
    partitions: tuple[str, ...] = ("iid",)
    tasks: tuple[int, ...] = (5,)
    each: Literal["", "task", "part", "round", "zeta", "attack", "dataset"] = ""
    """Measure once for each of these. The last two read an inversion and the data, and no run."""
    mean: str = ""
    """The name of a further metric: the mean of a row."""
    compression: Compression | None = None
    beside_zeroshot: Arm | None = None
    """Another zero-shot row, which the table has wherever it has the usual one."""
    clients: int | None = None
    one_seed: bool = False
    class_orders: tuple[Any, ...] = ()
    """Each seed is repeated under each of these."""
    unseen: str | None = None
    """The dataset of `retained_acc`."""
    trial: bool = False
    ids: Mapping[str, str] = field(default_factory=dict)
    """Datasets that the paper prints under another id."""

    title: str = ""
    corner: str = "Method"
    rows: Axis = "arm"
    columns: tuple[Axis, ...] = ("metric",)
    """The header's levels from the top. What else varies divides the table into panels."""
    bold: bool = True
    delta: bool = False
    spread: bool = False
    changes: bool = False
    """Close each panel with its last row minus its first."""

    def panel(self, labels: Mapping[str, str]) -> str:
        """The title of the panel that a cell with these labels stands in."""
        axes = [axis for axis in PANEL_AXES if axis not in (self.rows, *self.columns)]
        return ", ".join(labels[axis] for axis in axes if labels.get(axis))


@dataclass(frozen=True)
class Target:
    caption: str
    parts: tuple[Part, ...]
    drawing: str = ""
    """For a figure, the module in `figures` that draws it."""
    latex: bool = False
    """The caption is LaTeX, not text."""
    keys: Mapping[str, Any] = field(default_factory=dict)
    """Keys of the configuration that all its runs replace. They do not make it incomparable."""


def title(name: str) -> str:
    """table5_pictures -> Table 5 pictures."""
    return re.sub(r"^(table|figure)(?=\d)", r"\1 ", name).replace("_", " ").capitalize()
