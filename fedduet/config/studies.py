"""The keys under `experiments` and `tuning`."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from fedduet.config.fields import Choices, ClassOrder, Few, Latex, Seed
from fedduet.core.values import Value
from fedduet.data.jobs import Scheme
from fedduet.data.schedules import ScheduleName
from fedduet.federation.counts import Protocol


class Study(Value):
    model_config = ConfigDict(use_attribute_docstrings=True)

    datasets: Choices[str] | None = None
    partitions: Choices[Scheme] | None = None
    tasks: Choices[Few] | None = None
    seeds: Choices[Seed] | None = None


class Experiment(Study):
    """A table or plot of your own. The lists that it leaves out are the configuration's."""

    methods: Choices[str]
    sweep: dict[str, Choices[Any]] = Field({})
    """Values by setting or axis. Each method gets a row for every combination."""
    plot: str | None = None
    """A name in `sweep`, or a metric. The result is then a figure with that along its x axis."""
    columns: str | None = None
    """A name in `sweep`. Its values then head the table's columns, and do not make rows."""
    metrics: Choices[str] = Field(["avg_acc", "last_acc"])
    caption: str = ""
    caption_latex: Latex = ""
    """In place of `caption`, and set as it is written."""
    class_orders: Choices[ClassOrder] | None = None
    """Each cell is the mean over these, as over the seeds."""
    retained_on: str | None = None
    """The dataset, never trained on, of the metric retained_acc."""
    validation: float | None = Field(None, ge=0, lt=1)
    schedule: ScheduleName | None = None
    clients: Few | None = None
    evaluation: Protocol | None = None


class Tuning(Study):
    """What `fedduet tune` does. Without `seeds`, it takes the configuration's first."""

    methods: Choices[str] | None = None
    trials: Few = 8
    """For each method. The first has the settings in force."""
    metric: Literal["avg_acc", "last_acc"] = "avg_acc"
    validation: float | None = Field(None, gt=0, lt=1)
    """null: the configuration's, or else 0.2."""
