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
    "backward_transfer", "worst_client", "stored_mb", "retained_acc",
    "alignment", "i2t_r1", "i2t_r5", "i2t_r10", "t2i_r1", "t2i_r5", "t2i_r10",
)  # fmt: skip
"""Those that give one number for a run. Task-incremental runs have those before `alignment`."""
KEYS = {
    "methods", "datasets", "partitions", "tasks", "seeds", "validation", "schedule", "clients",
    "evaluation",
}  # fmt: skip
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
    metrics, drawing = list(experiment.metrics), "lines" if experiment.plot else ""
    if experiment.plot in METRICS and experiment.plot not in experiment.sweep:
        metrics, drawing = list(dict.fromkeys([experiment.plot, *metrics])), "points"
        if not metrics[1:]:
            raise UserError(f"it plots {experiment.plot} against itself. List another metric.")
    if wrong := [metric for metric in metrics if metric not in known]:
        raise UserError(unknown("metric", wrong[0], known))
    if "worst_client" in metrics and varied.config.evaluation == "dealt":
        raise UserError(
            "worst_client needs `evaluation: full` or `matched`. Under `dealt`, a client is "
            "scored on a small random share of the test images."
        )
    rows = list(arms(varied, experiment.methods, experiment.sweep))
    _check_axes(experiment, set(rows[0].keys), stream)
    _check_unseen(varied, experiment, datasets)
    if experiment.caption and experiment.caption_latex:
        raise UserError("it has both caption and caption_latex. Keep one.")

    grouped = any(re.search(r"_r\d", metric) for metric in metrics)
    columns: list[Axis] = ["group", "metric"] if grouped else ["metric"]
    if experiment.columns:
        columns.insert(0, "across")
        rows = [_in_column(plan, arm, experiment.columns) for arm in rows]
    elif drawing == "lines":
        rows = [_on_line(plan, arm, str(experiment.plot)) for arm in rows]
    part = Part(
        name,
        tuple(metrics),
        arms=tuple(rows),
        datasets=datasets,
        columns=tuple(columns) if "partitions" in rows[0].keys else ("partition", *columns),
        spread=True,
        follows_reading=False,
        class_orders=tuple(experiment.class_orders or ()),
        unseen=experiment.retained_on,
    )
    caption = experiment.caption_latex or experiment.caption or f"The experiment {name}."
    return varied, Target(caption, (part,), drawing, latex=bool(experiment.caption_latex))


def one_stream(plan: Plan, listed: bool) -> tuple[str, ...]:
    """The datasets that a study lists, or else the configuration's class-incremental ones."""
    datasets = plan.listed_datasets if listed else plan.datasets(("cifar100",))
    if len({plan.source(dataset).stream for dataset in datasets}) > 1:
        raise UserError("its datasets have different kinds of stream. Declare one table for each.")
    return tuple(datasets)


def _check_axes(experiment: Experiment, axes: set[str], stream: str) -> None:
    if experiment.plot and experiment.plot not in (plottable := [*experiment.sweep, *METRICS]):
        raise UserError(f"plot: {unknown('swept name or metric', experiment.plot, plottable)}")
    if experiment.columns and experiment.columns not in experiment.sweep:
        raise UserError(f"columns: {unknown('swept name', experiment.columns, experiment.sweep)}")
    if experiment.columns and experiment.plot:
        raise UserError("it has both plot and columns. Keep one.")
    for key in ("tasks", "schedule", "clients"):
        if key in axes and getattr(experiment, key):
            raise UserError(f"it both sweeps and sets {key}. Keep one.")
    if "tasks" in axes and stream != "class":
        raise UserError(f"a {stream}-incremental stream has a fixed number of tasks.")
    if "partitions" in axes and experiment.partitions:
        raise UserError("it sweeps β and lists partitions. Keep one.")
    if "class_order" in axes and experiment.class_orders:
        raise UserError("it sweeps class_order and averages over class_orders. Keep one.")
    if ("class_order" in axes or experiment.class_orders) and stream != "class":
        raise UserError(f"a {stream}-incremental stream has no class order to vary.")


def _check_unseen(plan: Plan, experiment: Experiment, datasets: tuple[str, ...]) -> None:
    if bool(experiment.retained_on) != ("retained_acc" in [*experiment.metrics, experiment.plot]):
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


def _in_column(plan: Plan, arm: Arm, name: str) -> Arm:
    return replace(_on_line(plan, arm, name), across=f"{name}={arm.point[name]}")
