"""Untrained CLIP at the paper's size, beside what the paper prints for its baselines."""

from statistics import fmean

import pandas as pd

from benchmarks.reproduction import markdown
from fedduet.paper.measures import METRICS, Stored
from fedduet.paper.printed import printed
from fedduet.paper.request import Key
from fedduet.plugins.registry import PEFT

BASELINES = [name for name in PEFT if name != "fedduet"]
TABLES = {"cifar100": ("3", "4"), "tinyimagenet": ("17", "18")}
"""By dataset, the tables that print its recall and its alignment."""
RECALLS = ("i2t_r1", "i2t_r5", "i2t_r10")


def table(runs: pd.DataFrame) -> str:
    runs = runs[runs["as printed"] & (runs["row"] == "zeroshot") & (runs["setting"] == "IID, T=5")]
    lines = []
    for dataset in TABLES:
        named = zip(runs["Method"], runs["stored"], strict=True)
        own = {name: run for name, run in named if run.job.data.name == dataset}
        for name in sorted(own):
            label = own[name].record.data["label"]
            lines.append({"Dataset": label, "Row": name, **_measured(own[name])})
        if own:
            lines.append({"Dataset": label, "Row": "*Baselines, as printed*", **_printed(dataset)})
    return markdown(pd.DataFrame(lines), texts=2)


def _measured(run: Stored) -> dict[str, str]:
    metrics = (METRICS[name] for name in ("avg_acc", "last_acc", *RECALLS))
    texts = {metric.label: f"{metric.read(run, None):.2f}" for metric in metrics}
    alignment = fmean(METRICS["alignment"].read(run, task) for task in range(run.job.steps))
    return texts | {"Alignment": f"{alignment:.4f}"}


def _printed(dataset: str) -> dict[str, str]:
    def span(table: str, methods: list[str], metric: str) -> str:
        found = (printed(Key(table, dataset, "iid", "5", name, "", metric)) for name in methods)
        texts = sorted((value.text for value in found if value), key=float)
        return f"{texts[0]} to {texts[-1]}"

    recall, alignment = TABLES[dataset]
    accuracies = ("avg_acc", "last_acc")
    return {
        **{METRICS[name].label: span("1", ["fed_cprompt", "powder"], name) for name in accuracies},
        **{METRICS[name].label: span(recall, BASELINES, name) for name in RECALLS},
        "Alignment": span(alignment, BASELINES, "alignment_mean"),
    }
