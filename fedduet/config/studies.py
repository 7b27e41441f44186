"""The keys under `experiments` and `tuning`."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from fedduet.config.fields import Choices, ClassOrder, Few, Latex, Seed
from fedduet.core.values import Value
from fedduet.data.jobs import Scheme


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
    """A name in `sweep`. The result is then a figure with that along its x axis."""
    metrics: Choices[str] = Field(["avg_acc", "last_acc"])
    caption: str = ""
    caption_latex: Latex = ""
    """In place of `caption`, and set as it is written."""
    class_orders: Choices[ClassOrder] | None = None
    """Each cell is the mean over these, as over the seeds."""
    retained_on: str | None = None
    """The dataset, never trained on, of the metric retained_acc."""
    validation: float | None = Field(None, ge=0, lt=1)


class Tuning(Study):
    """What `fedduet tune` does. Without `seeds`, it takes the configuration's first."""

    methods: Choices[str] | None = None
    trials: Few = 8
    """For each method. The first has the settings in force."""
    metric: Literal["avg_acc", "last_acc"] = "avg_acc"
    validation: float | None = Field(None, gt=0, lt=1)
    """null: the configuration's, or else 0.2."""
