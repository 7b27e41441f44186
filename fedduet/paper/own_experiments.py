"""The tables that a configuration declares under `experiments`."""

import math
import re
from itertools import product

from fedduet.core.errors import UserError, unknown
from fedduet.paper.targets import Arm, Part, Target
from fedduet.pipeline.plan import Plan

TAKEN = r"all|report|paper|partial|comparison|claims|benchmark|(table|figure)\d.*"
METRICS = (
    "avg_acc", "last_acc", "forgetting", "stability", "plasticity", "traffic_mb", "memory_mib",
    "alignment", "i2t_r1", "i2t_r5", "i2t_r10", "t2i_r1", "t2i_r5", "t2i_r10",
)  # fmt: skip
"""Those that give one number for a run. Task-incremental runs have those before `alignment`."""
MOST_ROWS = 1000


def declare(plan: Plan, name: str) -> tuple[Plan, Target]:
    """The experiment's table, and the plan with its keys in place of the configuration's."""
    try:
        return _declare(plan, name)
    except UserError as error:
        raise UserError(f"experiments.{name}: {error}") from None


def _declare(plan: Plan, name: str) -> tuple[Plan, Target]:
    if not re.fullmatch("[a-z][a-z0-9_]*", name):
        raise UserError("a name has small letters, digits and underscores, a letter first.")
    if re.fullmatch(TAKEN, name):
        raise UserError("that is the name of another output.")
    experiment = plan.config.experiments[name]
    if len(experiment.methods) * math.prod(map(len, experiment.sweep.values())) > MOST_ROWS:
        raise UserError(f"its methods and sweep make more than {MOST_ROWS} rows.")
    keys = experiment.model_dump(exclude={"caption", "sweep", "metrics"}, exclude_none=True)
    varied = plan.varied(keys)
    datasets = varied.listed_datasets if experiment.datasets else varied.datasets(("cifar100",))
    if len(streams := {varied.source(dataset).stream for dataset in datasets}) > 1:
        raise UserError("its datasets have different kinds of stream. Declare one table for each.")
    known = METRICS[: METRICS.index("alignment")] if streams == {"task"} else METRICS
    if wrong := [metric for metric in experiment.metrics if metric not in known]:
        raise UserError(unknown("metric", wrong[0], known))

    arms = []
    for row, values in product(experiment.methods, product(*experiment.sweep.values())):
        varied.settings(row, settings := dict(zip(experiment.sweep, values, strict=True)))
        changes = [f"{setting}={value}" for setting, value in settings.items()]
        label, variant = ", ".join([plan.methods.label(row), *changes]), row.partition(":")[2]
        arms.append(Arm(label, ";".join(filter(None, [variant, *changes])), settings, row=row))
    part = Part(
        name,
        tuple(experiment.metrics),
        arms=tuple(arms),
        datasets=tuple(datasets),
        columns=("partition", "group", "metric")
        if any("_r" in metric for metric in experiment.metrics)
        else ("partition", "metric"),
        spread=True,
        follows_reading=False,
    )
    return varied, Target(experiment.caption or f"The experiment {name}.", (part,))
