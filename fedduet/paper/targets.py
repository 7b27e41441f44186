"""The paper's tables as data: which runs each needs, and how they are laid out."""

from dataclasses import dataclass
from typing import Literal

Axis = Literal["dataset", "partition", "tasks", "metric"]

FULL_TUNING = ("fedavg", "fedprox", "fed_ewc", "fed_lwf")
PEFT = ("fedweit", "fedknow", "fedclip", "fed_cprompt", "powder", "pfedmoap", "moafcl", "fedduet")
REFERENCES = ("zeroshot", "local_only", "fed_ridge")


@dataclass(frozen=True)
class Target:
    """The configuration's lists replace the lists here."""

    caption: str
    methods: tuple[str, ...]
    """The paper's rows. Methods that users add follow them, and then the reference rows."""
    datasets: tuple[str, ...]
    partitions: tuple[str, ...]
    tasks: tuple[int, ...]
    metrics: tuple[str, ...]
    columns: tuple[Axis, ...]
    """The header's levels from the top. The other axes divide the table into panels."""
    spread: bool = False
    """Print the standard deviation over seeds beside each mean."""


TARGETS = {
    "table1": Target(
        caption="Class-incremental accuracy (%). Avg is the mean over the T steps of the accuracy "
        "on all classes seen; Last is that accuracy after the final task.",
        methods=FULL_TUNING + PEFT,
        datasets=("cifar100", "tinyimagenet"),
        partitions=("iid", "beta0.5", "beta0.1"),
        tasks=(5, 10),
        metrics=("avg_acc", "last_acc"),
        columns=("partition", "tasks", "metric"),
    ),
    "table16": Target(
        caption="Avg accuracy (%) and its sample standard deviation over seeds.",
        methods=PEFT,
        datasets=("cifar100", "tinyimagenet"),
        partitions=("iid", "beta0.1"),
        tasks=(5,),
        metrics=("avg_acc",),
        columns=("dataset", "partition", "tasks"),
        spread=True,
    ),
}
