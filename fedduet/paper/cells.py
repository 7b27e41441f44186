"""Planning a part: a cell for each of its numbers, which names the results that will fill it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from fedduet.core.job import Job
from fedduet.data.jobs import SITES, class_count, concentration
from fedduet.paper.measures import METRICS
from fedduet.paper.request import Cell, Key, Lookup
from fedduet.paper.targets import READINGS, REFERENCES, RIVALS, Arm, Part
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import FULL_TUNING, PEFT
from fedduet.runs.jobs import Run


def plan_part(plan: Plan, part: Part) -> list[Cell]:
    planner = {"attack": _attack_cells, "dataset": _size_cells}.get(part.each, _run_cells)
    cells = list(planner(plan, part))
    return cells + _row_means(part, cells) if part.mean else cells


def _path(job: Job) -> str:
    return job.output(Path()).as_posix()


def grid(plan: Plan, part: Part) -> list[tuple[str, str, int]]:
    """The part's datasets, partitions and numbers of tasks under this configuration."""
    cells: list[tuple[str, str, int]] = []
    for dataset in plan.datasets(part.datasets):
        partitions, fixed = plan.choices("partitions", part.partitions), plan.fixed_tasks(dataset)
        if plan.sites(dataset) and not (part.clients or plan.given.get("partitions")):
            partitions = [SITES]
        tasks = [fixed] if fixed else plan.choices("tasks", part.tasks)
        cells += product([dataset], partitions, tasks)
    return cells


def fedduet_row(plan: Plan) -> str:
    """The Fed-Duet of its own tables: the paper's, unless `methods` has only the released one."""
    return next((row for row in READINGS if row in (plan.config.methods or ())), READINGS[0])


def usual_rows(plan: Plan, methods: Sequence[str]) -> list[str]:
    """A table's own methods, then the user's, then the references."""
    rows = list(methods)
    if "fedduet" in methods:
        rows += READINGS[1:]
    known = FULL_TUNING + PEFT + REFERENCES + RIVALS
    rows += [name for name in plan.methods.names if name not in known]
    if plan.config.ours:
        rows.append(plan.config.ours)
    return list(dict.fromkeys([*rows, *REFERENCES]))


def _arms(plan: Plan, part: Part) -> list[Arm]:
    usual = usual_rows(plan, part.methods)
    ours, arms = fedduet_row(plan), []
    for row in (plan.config.methods or usual) if part.methods else ():
        if not (part.arms and row == ours):  # it is among the part's own arms
            arms.append(
                Arm(plan.methods.label(row), row.partition(":")[2], ours=row == ours, row=row)
            )
    other = part.beside_zeroshot
    if other and any(arm.row == other.row for arm in arms):
        repeats = other.keys and all(getattr(plan.config, k) == v for k, v in other.keys.items())
        if not repeats:
            arms.insert([arm.row for arm in arms].index(other.row) + 1, other)
    variations = (replace(arm, row=ours) if part.follows_reading else arm for arm in part.arms)
    return sorted([*arms, *variations], key=lambda arm: _is_reference(plan, arm))


def _variant(arm: Arm, *more: str) -> str:
    """Its name in CSV files."""
    parts = [arm.row.partition(":")[2], *arm.variant.split(";"), *more]
    return ";".join(dict.fromkeys(filter(None, parts)))


def _as_printed(key: Key, dataset: str) -> Key:
    """The paper has one Fed-Duet, which either reading may have given."""
    variant = ";".join(word for word in key.variant.split(";") if word != "released")
    return key._replace(dataset=dataset, variant=variant)


def _is_reference(plan: Plan, arm: Arm) -> bool:
    about = plan.methods.declaration(arm.row.partition(":")[0]).about
    return about.reference or plan.methods.is_joint(arm.row)


def _run_cells(base: Plan, part: Part) -> Iterator[Cell]:
    arms = [(arm, base.varied(arm.keys)) for arm in _arms(base, part)]
    compared = len({arm.row for arm, _ in arms}) > 1
    cells = ((arm, plan, cell) for arm, plan in arms for cell in grid(plan, part))
    for arm, plan, (dataset, partition, tasks) in cells:
        how: dict[str, Any] = {
            "swept": arm.settings,
            "clients": part.clients,
            "compression": arm.compression or part.compression,
            "first_task_only": part.each == "round",
            "trial": part.trial,
            "unseen": part.unseen,
        }
        orders = [plan.varied({"class_order": order}) for order in part.class_orders] or [plan]
        repeats = product(orders, _seeds(plan, part))
        runs = [each.run(arm.row, dataset, partition, tasks, s, **how) for each, s in repeats]
        paths = list(map(_path, runs))
        papers = _papers_dataset(plan, part, dataset)
        place = {
            "dataset": plan.source(dataset).label,
            "partition": "" if "partitions" in arm.keys else _partition_label(partition),
            "tasks": "" if "tasks" in arm.keys else f"T={tasks}",
            "arm": arm.label,
            "across": arm.across,
        }
        papers_tasks = tasks in part.tasks or bool(plan.source(dataset).parts)
        in_paper = papers and papers_tasks and partition in part.partitions
        for (at, suffix, labels), name in product(
            _moments(plan, part, dataset, runs[0]), part.metrics
        ):
            variant = _variant(arm, "backbone=compressed" if part.compression else "", suffix)
            table = part.ids.get(dataset, part.id)
            key = Key(table, dataset, partition, str(tasks), runs[0].method, variant, name)
            yield Cell(
                key,
                place | {"metric": METRICS[name].label, "group": METRICS[name].group} | labels,
                [[Lookup(path, name, at)] for path in paths],
                arm,
                _as_printed(key, papers) if in_paper else None,
                _is_reference(plan, arm),
                compared and arm.row == plan.config.ours,
            )


def _moments(
    plan: Plan, part: Part, dataset: str, run: Run
) -> list[tuple[Any, str, dict[str, str]]]:
    """Where a run is measured: the metric's argument, its name in CSV files, and its labels."""
    if part.each == "task":
        return [(i, f"task={i}", {"step": f"Task {i}"}) for i in range(run.steps)]
    if part.each == "part":
        parts = enumerate(list(plan.source(dataset).parts.items())[: run.steps])
        return [(i, f"column={name}", {"step": label}) for i, (name, label) in parts]
    if part.each == "zeta":
        return [(i / 10, f"zeta={i / 10:g}", {}) for i in range(11)]
    if part.each == "round":
        settings: Any = plan.settings(fedduet_row(plan))
        rounds = range(run.stop_after_round or settings.rounds)
        stages = [1 if settings.stage(r) == settings.stage(0) else 2 for r in rounds]
        return [
            (f"round/{r}", f"task=0;round={r + 1}", {"step": str(r + 1), "stage": f"stage {stage}"})
            for r, stage in enumerate(stages)
        ]
    return [(None, "", {})]


def _attack_cells(plan: Plan, part: Part) -> Iterator[Cell]:
    for dataset in plan.datasets(part.datasets):
        jobs = [plan.inversion(dataset, seed) for seed in _seeds(plan, part)]
        papers = _papers_dataset(plan, part, dataset)
        cases = product(enumerate(jobs[0].attacks), enumerate(jobs[0].steps), part.metrics)
        for (attack, (batch, noise)), (moment, step), name in cases:
            variant = f"sigma={noise:g};iter={step}"
            if batch == 1:
                variant += ";batch=1"
            key = Key(part.id, dataset, "", "", "fedduet", variant, name)
            labels = {
                "dataset": plan.source(dataset).label,
                "across": f"Batch of {batch}",
                "group": f"σ={noise:g}",
                "step": str(step),
                "metric": METRICS[name].label,
            }
            sources = [[Lookup(_path(job), name, (attack, moment, batch))] for job in jobs]
            yield Cell(key, labels, sources, printed_as=key if papers else None)


def _size_cells(plan: Plan, part: Part) -> Iterator[Cell]:
    """The datasets that the user lists, or else those of every kind of stream."""
    streams = defaultdict(list)
    for name in part.datasets:
        streams[plan.source(name).stream].append(name)
    datasets = [name for names in streams.values() for name in plan.datasets(names)]
    for dataset in plan.listed_datasets if plan.given.get("datasets") else datasets:
        origin = plan.source(dataset)
        members: list[tuple[Any, tuple[str, str]]] = [(None, (dataset, origin.label))]
        if origin.stream == "task" and origin.archives:
            members = list(enumerate(origin.parts.items()))
        for (at, (name, label)), metric in product(members, part.metrics):
            key = Key(part.id, name, "", "", "", "", metric)
            labels = {"dataset": label, "metric": METRICS[metric].label}
            source = Lookup(_path(plan.sizes(dataset)), metric, at)
            yield Cell(key, labels, [[source]], printed_as=key)


def _row_means(part: Part, cells: list[Cell]) -> list[Cell]:
    rows = defaultdict(list)
    for cell in cells:
        rows[part.panel(cell.labels), cell.arm.label].append(cell)
    means = []
    for row in rows.values():
        first = row[0]
        common = {
            name: values[0] if len(set(values)) == 1 else ""
            for name, *values in zip(Key._fields, *(cell.key for cell in row), strict=True)
        }
        key = Key(**common | {"variant": _variant(first.arm), "metric": part.mean})
        printed_as = None
        if first.printed_as and all(cell.printed_as for cell in row):
            printed_as = _as_printed(key, key.dataset and first.printed_as.dataset)
        labels = {**first.labels, **{str(axis): "" for axis in part.columns}}
        labels[part.columns[-1]] = "Average"
        sources = [
            [source for cell in row for source in cell.sources[seed]]
            for seed in range(len(first.sources))
        ]
        means.append(replace(first, key=key, labels=labels, sources=sources, printed_as=printed_as))
    return means


def _seeds(plan: Plan, part: Part) -> list[int]:
    return plan.config.seeds[: 1 if part.one_seed else None]


def _partition_label(scheme: str) -> str:
    if count := class_count(scheme):
        return f"{count} class{'es' if count > 1 else ''} a client"
    if (beta := concentration(scheme)) is None:
        return "Own sites" if scheme == SITES else "IID"
    return f"Non-IID (β={beta:g})"


def _papers_dataset(plan: Plan, part: Part, dataset: str) -> str:
    """The one whose printed values stand beside ours. Only the demo's stand in for another."""
    data = plan.data(dataset)
    if dataset in part.datasets and not data.own:
        return dataset
    return "" if data.archives or data.own else part.datasets[0]
