"""Finished runs as small tables, whatever planned them. A study is one backbone on one dataset."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fedduet.backbone.jobs import Pruned, Student
from fedduet.core.errors import UserError
from fedduet.data.jobs import concentration
from fedduet.data.protocol import AUTHORS_TEMPLATE
from fedduet.data.source import source_of
from fedduet.paper.experiments import SHORT_RUNS
from fedduet.paper.measures import METRICS, Stored
from fedduet.paper.printed import printed
from fedduet.paper.request import Key
from fedduet.pipeline.plan import Plan
from fedduet.runs.jobs import Run

BY_ROUND = {"i2t_r1": "20", "alignment": "19", "positive_sim": "19", "negative_sim": "19"}
"""Metrics, with the tables that print them."""
WHOLE_CAPTION = "Avg / Last accuracy in per cent."
ROUND_CAPTION = (
    "After each round of the first task, with the values that Tables 19 and 20 print in brackets. "
    "R@1 is from image to text."
)
STOPPED_CAPTION = "Accuracy after each of the first tasks, with the runs that stopped there."
TRAFFIC_AT = "IID, T=10"
AS_PRINTED = ", as printed"


class Study(NamedTuple):
    name: str
    """The backbone and the data."""
    details: str
    """The scale, the seeds and the hardware."""
    tables: list[tuple[str, pd.DataFrame]]
    """Each with its caption. All entries are text."""


@cache
def _usual_plans() -> dict[str, Plan]:
    """By the words for their settings."""
    configs = {
        "": {"preset": "paper"},
        "own optimiser": {"preset": "paper", "optimisers": "original"},
        "quick settings": {"preset": "quick"},
    }
    return {name: Plan(config, dry=True) for name, config in configs.items()}


def label(row: str) -> str:
    try:
        return _usual_plans()[""].methods.label(row)
    except UserError:  # a method of someone else's, whose file is not here
        return row


def read_runs(records: Iterable[Path]) -> pd.DataFrame:
    """A row for each run: the paper's backbone first, and then the largest training sets."""
    stored = [run for run in map(Stored, sorted(records)) if _has_useful_accuracy(run)]
    jobs = [run.job for run in stored]
    rows = [_row(run, jobs) for run in stored]
    if not rows:
        return pd.DataFrame(columns=["study"])
    order = ["as printed", "images", "place"]
    return pd.DataFrame(rows).sort_values(order, ascending=[False, False, True], kind="stable")


def _has_useful_accuracy(run: Stored) -> bool:
    """The short runs that measure costs are tested on one image of each class."""
    shape = {
        "train_per_class": run.job.data.train_per_class,
        "test_per_class": run.job.data.test_per_class,
        "stop_after_task": run.job.stop_after_task,
    }
    is_short = all(value == SHORT_RUNS.keys[name] for name, value in shape.items())
    return not is_short and "diverged" not in run.record.data


def _row(stored: Stored, others: list[Run]) -> dict[str, Any]:
    run, data = stored.job, stored.record.data
    split, variant = run.partition, run.row.split(";")[0]
    variants = _usual_plans()[""].methods.variants(run.method) if _is_built_in(run) else ["joint"]
    row = f"{run.method}:{variant}" if variant in variants else run.method
    nearest, changed = _settings(run, row, others)
    conditions = _conditions(run)
    remarks = [*conditions, *filter(None, [nearest])]
    if epsilon := changed.pop("epsilon", None):
        remarks.append(f"ε={epsilon:g}")
        changed.pop("repeatable_noise", None)  # it picks the draw, as a seed does
    remarks += [f"{name}: {_yaml_text(value)}" for name, value in changed.items()]
    weights = stored.record.run["weights"]
    backbone = weights.get("whole", weights)["source"]
    scored = "validation" if run.data.validation else "test"
    images = f"{data['n_train']:,} training and {data['n_test']:,} {scored} images"
    is_papers = backbone == _usual_plans()[""].config.backbone
    return {
        "study": f"{backbone}, {data['label']}, {images}",
        "as printed": is_papers and _is_full_size(stored),
        "trial": bool(changed or conditions),
        "images": data["n_train"],
        "row": row,
        "Method": ", ".join([label(row), *remarks]),
        "setting": _setting(run),
        "place": (split.scheme != "iid", -(concentration(split.scheme) or 0), split.tasks),
        "whole": not run.stop_after_task,
        "by round": "inspected" in run.traits and run.stop_after_task == 1,
        "steps": run.steps,
        "stored": stored,
    }


def _is_built_in(run: Run) -> bool:
    return run.method in _usual_plans()[""].methods.names


def _is_full_size(stored: Stored) -> bool:
    size, data = source_of(stored.job.data).size, stored.record.data
    return (data["n_train"], data["n_test"]) == (size.train, size.test)


def _settings(run: Run, row: str, others: list[Run]) -> tuple[str, dict[str, Any]]:
    """The nearest of the usual settings, and how the run's differ from those."""
    if not _is_built_in(run):  # so only what sets it apart from the method's other runs is known
        alike = [other.settings for other in others if other.method == run.method]
        return "", {n: v for n, v in run.settings.items() if any(s.get(n) != v for s in alike)}
    changes = {}
    for name, plan in _usual_plans().items():
        usual = plan.settings(row).model_dump(mode="json")
        changes[name] = {n: v for n, v in run.settings.items() if v != usual.get(n)}
    nearest = min(changes, key=lambda name: len(changes[name]))
    return nearest, changes[nearest]


def _conditions(run: Run) -> list[str]:
    """How a run differs from its study, other than by its settings."""
    remarks = [f'"{text}"' for text in run.template]
    if run.protocol == "authors":
        own_texts = [] if run.template == (AUTHORS_TEMPLATE,) else remarks
        remarks = ["the authors' protocol", *own_texts]
    if isinstance(run.weights, Pruned):
        remarks.append("pruned as the paper describes")
    if isinstance(run.weights, Student):
        remarks.append(f"a student of {run.weights.steps:,} steps")
    if run.evaluation != "dealt":
        remarks.append(f"evaluation: {run.evaluation}")
    return remarks


def _setting(run: Run) -> str:
    split = run.partition
    scheme = "IID" if split.scheme == "iid" else split.scheme.replace("beta", "β=")
    usual = {"clients": 5, "schedule": "together", "class_order": None, "initial_classes": None}
    unusual = [f"{name}={value}" for name, value in split if usual.get(name, value) != value]
    return ", ".join([scheme, f"T={split.tasks}", *unusual])


def _yaml_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(str, value))}]"
    return str(value).removesuffix(".0")


def _by_seed(runs: pd.DataFrame) -> list[Stored]:
    """One run for each seed, since runs may also differ in their precision or their code."""
    return list({run.job.partition.seed: run for run in runs["stored"]}.values())


def accuracy(runs: pd.DataFrame) -> str:
    """Avg / Last, as means over the seeds."""
    names = ("avg_acc", "last_acc")
    values = [[METRICS[name].read(run, None) for name in names] for run in _by_seed(runs)]
    text = "{:.2f} / {:.2f}".format(*pd.DataFrame(values).mean())
    return f"{text} ({len(values)} seeds)" if values[1:] else text


def printed_accuracy(run: Run, method: str) -> str:
    """Table 1's Avg / Last in the setting of this run, or else nothing."""
    place = "1", run.data.name, run.partition.scheme, str(run.partition.tasks), method, ""
    found = (printed(Key(*place, name)) for name in ("avg_acc", "last_acc"))
    return " / ".join(value.text for value in found if value)


def accuracy_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Accuracy, the traffic at IID and T=10, and at the paper's size what the paper prints."""
    groups = list(runs.groupby(["Method", "setting"], sort=False))
    cells = [(name, setting, accuracy(group)) for (name, setting), group in groups]
    for (name, setting), group in groups:
        if setting == TRAFFIC_AT:
            megabytes = METRICS["traffic_mb"].read(group["stored"].iloc[0], None)
            cells.append((name, f"MB sent at {setting}", f"{megabytes:,.0f}"))
    for setting, group in runs[runs["as printed"]].groupby("setting", sort=False):
        for method in dict.fromkeys([*(run.job.method for run in runs["stored"]), "fedduet"]):
            text = printed_accuracy(group["stored"].iloc[0].job, method)
            if text and str(setting).count(",") == 1:  # more would name an unusual scenario
                cells.append((label(method) + AS_PRINTED, setting, text))
    long = pd.DataFrame(cells, columns=["Method", "setting", "text"])
    table = long.pivot(index="Method", columns="setting", values="text")
    rows = sorted(table.index, key=lambda name: (name.endswith(AS_PRINTED), name))
    return table.loc[rows, list(long["setting"].unique())].fillna("").reset_index()


def first_tasks_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Runs that stopped early, beside the same tasks of the whole ones."""
    rows, steps = [], runs.loc[~runs["whole"], "steps"].max()
    for name, group in runs[~(runs["whole"] & runs["trial"])].groupby("Method"):
        longest = _by_seed(group[group["steps"] == group["steps"].max()])
        first = pd.DataFrame([run.accuracy.steps[:steps] for run in longest]).mean()
        rows.append({"Method": name} | {f"Task {i + 1}": f"{v:.2f}" for i, v in enumerate(first)})
    return pd.DataFrame(rows).fillna("")


def rounds_done(run: Stored) -> int:
    return run.job.stop_after_round or run.job.settings["rounds"]


def round_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Tables 19 and 20, from each method's longest run."""
    rows = []
    for name, group in runs.groupby("Method"):
        stored = max(group["stored"], key=rounds_done)
        for round_ in range(rounds_done(stored)):
            row = {"Method": str(name), "Round": str(round_ + 1)}
            for metric, table in BY_ROUND.items():
                at = f"task=0;round={round_ + 1}"
                theirs = printed(Key(table, "cifar100", "iid", "5", "fedduet", at, metric))
                about = METRICS[metric]
                row[about.label] = f"{about.read(stored, f'round/{round_}'):.{about.decimals}f}"
                if theirs and group["as printed"].all():
                    row[about.label] += f" ({theirs.text})"
            rows.append(row)
    return pd.DataFrame(rows)


def _computed_on(run: Stored) -> str:
    used = run.record.environment
    devices = re.sub(r", \d+ threads", "", used["device"]).split(" then ")
    return f"{' then '.join(dict.fromkeys(devices))}, {used['precision']}"


def hardware(runs: pd.DataFrame) -> str:
    """The most common device and precision, and then the rows that had another."""
    kinds = runs["stored"].map(_computed_on)
    usual, *others = kinds.value_counts().index
    rows = (sorted(set(runs["Method"][kinds == kind])) for kind in others)
    apart = (f"On {kind}: {'; '.join(names)}" for kind, names in zip(others, rows, strict=True))
    return ". ".join([usual, *apart])


def _details(runs: pd.DataFrame) -> str:
    stored = list(runs["stored"])
    seeds = " and ".join(map(str, sorted({run.job.partition.seed for run in stored})))
    scale = "the whole dataset" if _is_full_size(stored[0]) else "not the whole dataset"
    return f"{scale}. Seed {seeds}; {hardware(runs)}."


def studies(runs: pd.DataFrame) -> Iterator[Study]:
    for name, study in runs.groupby("study", sort=False):
        tables = []
        if study["whole"].any():
            tables.append((WHOLE_CAPTION, accuracy_table(study[study["whole"]])))
        for setting, alike in study.groupby("setting", sort=False):
            if alike["by round"].any():
                tables.append(
                    (f"{setting}. {ROUND_CAPTION}", round_table(alike[alike["by round"]]))
                )
            alike = alike[~alike["by round"]]
            if not alike["whole"].all():
                tables.append((f"{setting}. {STOPPED_CAPTION}", first_tasks_table(alike)))
        yield Study(str(name), _details(study), tables)
