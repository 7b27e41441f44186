"""The tables and plots that a configuration declares under `experiments`."""

import math
import re
from dataclasses import replace

from fedduet.config.studies import Experiment
from fedduet.core.errors import UserError, unknown
from fedduet.paper.sweeps import arms
from fedduet.paper.targets import Arm, Axis, Part, Target
from fedduet.pipeline.plan import Plan

TAKEN = r"all|report|paper|tuned|partial|comparison|claims|benchmark|(table|figure)\d.*"
METRICS = (
    "avg_acc", "last_acc", "forgetting", "stability", "plasticity", "traffic_mb", "memory_mib",
    "retained_acc", "alignment", "i2t_r1", "i2t_r5", "i2t_r10", "t2i_r1", "t2i_r5", "t2i_r10",
)  # fmt: skip
"""Those that give one number for a run. Task-incremental runs have those before `alignment`."""
KEYS = {"methods", "datasets", "partitions", "tasks", "seeds", "validation"}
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
    varied = plan.varied(experiment.model_dump(include=KEYS, exclude_none=True))
    datasets = one_stream(varied, listed=bool(experiment.datasets))
    stream = varied.source(datasets[0]).stream
    known = METRICS[: METRICS.index("alignment")] if stream == "task" else METRICS
    if wrong := [metric for metric in experiment.metrics if metric not in known]:
        raise UserError(unknown("metric", wrong[0], known))
    rows = list(arms(varied, experiment.methods, experiment.sweep))
    _check_axes(experiment, set(rows[0].keys), stream)
    _check_unseen(varied, experiment, datasets)
    if experiment.caption and experiment.caption_latex:
        raise UserError("it has both caption and caption_latex. Keep one.")

    grouped = any(re.search(r"_r\d", metric) for metric in experiment.metrics)
    columns: list[Axis] = ["group", "metric"] if grouped else ["metric"]
    part = Part(
        name,
        tuple(experiment.metrics),
        arms=tuple(
            _on_line(plan, arm, experiment.plot) if experiment.plot else arm for arm in rows
        ),
        datasets=datasets,
        columns=tuple(columns) if "partitions" in rows[0].keys else ("partition", *columns),
        spread=True,
        follows_reading=False,
        class_orders=tuple(experiment.class_orders or ()),
        unseen=experiment.retained_on,
    )
    caption = experiment.caption_latex or experiment.caption or f"The experiment {name}."
    drawing = "lines" if experiment.plot else ""
    return varied, Target(caption, (part,), drawing, latex=bool(experiment.caption_latex))


def one_stream(plan: Plan, listed: bool) -> tuple[str, ...]:
    """The datasets that a study lists, or else the configuration's class-incremental ones."""
    datasets = plan.listed_datasets if listed else plan.datasets(("cifar100",))
    if len({plan.source(dataset).stream for dataset in datasets}) > 1:
        raise UserError("its datasets have different kinds of stream. Declare one table for each.")
    return tuple(datasets)


def _check_axes(experiment: Experiment, axes: set[str], stream: str) -> None:
    if experiment.plot and experiment.plot not in experiment.sweep:
        raise UserError(f"plot: {unknown('swept name', experiment.plot, experiment.sweep)}")
    if "partitions" in axes and experiment.partitions:
        raise UserError("it sweeps β and lists partitions. Keep one.")
    if "class_order" in axes and experiment.class_orders:
        raise UserError("it sweeps class_order and averages over class_orders. Keep one.")
    if ("class_order" in axes or experiment.class_orders) and stream != "class":
        raise UserError(f"a {stream}-incremental stream has no class order to vary.")


def _check_unseen(plan: Plan, experiment: Experiment, datasets: tuple[str, ...]) -> None:
    if bool(experiment.retained_on) != ("retained_acc" in experiment.metrics):
        raise UserError("the metric retained_acc and the key retained_on go together.")
    if experiment.retained_on:
        other = plan.varied({"datasets": [experiment.retained_on]})
        trained = {part for dataset in datasets for part in (dataset, *plan.source(dataset).parts)}
        if (unseen := other.listed_datasets[0]) in trained:
            raise UserError(f"retained_on: the methods train on {unseen}. Name another dataset.")
        if other.source(unseen).stream != "class":
            raise UserError(f"retained_on: {unseen} has several parts. Name a plain dataset.")


def _on_line(plan: Plan, arm: Arm, x: str) -> Arm:
    """Arms that differ only along the x axis share a label."""
    others = (f"{name}={value}" for name, value in arm.point.items() if name != x)
    return replace(arm, label=", ".join([plan.methods.label(arm.row), *others]), across=x)
