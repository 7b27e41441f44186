"""All finished runs of a results folder or a bundle as one table, whatever planned them."""

from pathlib import Path
from typing import Any

import pandas as pd

from fedduet.core.errors import UserError, unknown
from fedduet.federation.record import stop_of
from fedduet.paper.measures import METRICS, Stored
from fedduet.runs.bundle import RUNS

SCORES = ("avg_acc", "last_acc", "forgetting", "retained_acc", "traffic_mb")
COLUMNS = (
    "method", "dataset", "partition", "tasks", "seed", "clients", "backbone", "settings", *SCORES,
    "seconds", "trained_parameters", "scored_on", "n_train", "n_test", "tasks_learned",
    "class_order", "initial_classes", "template", "evaluation", "diverged", "key", "code", "date",
    "device", "precision", "imported", "path", "variant", "stopped_after", "sample", "official",
    "retained_on", "protocol", "schedule",
)  # fmt: skip


def read(results: Path) -> pd.DataFrame:
    if not results.is_dir():
        raise UserError(f"there is no folder {results}.")
    rows = [_row(Stored(path)) for path in sorted(results.glob(RUNS))]
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype({"trained_parameters": "Int64"})


def where(runs: pd.DataFrame, name: str, text: str) -> pd.DataFrame:
    """The rows in which a column or setting has one of the values, given as `a,b`."""
    settings = {setting for entry in runs["settings"] for setting in entry}
    if name not in COLUMNS and name not in settings:
        raise UserError(unknown("column or setting", name, {*COLUMNS, *settings}))
    values = runs[name] if name in COLUMNS else [s.get(name, "") for s in runs["settings"]]
    accepted = set(map(_comparable, [text, *text.split(",")]))
    return runs.loc[[_comparable(value) in accepted for value in values]]


def _comparable(value: Any) -> float | str:
    try:
        return float(str(value))
    except ValueError:
        return str(value).lower()


def _row(stored: Stored) -> dict[str, Any]:
    record = stored.record
    run, split, used = record.run, record.run["partition"], record.environment
    weights, source = run["weights"].get("whole", run["weights"]), used.get("source", {})
    backbone = weights.get("source", "demo")
    if "whole" in run["weights"]:
        backbone += ", distilled" if "steps" in run["weights"] else ", pruned"
    diverged = "diverged" in record.data
    return {
        **{name: run.get(name) for name in ("method", "settings", "evaluation")},
        **{n: split.get(n) for n in ("tasks", "seed", "clients", "class_order", "initial_classes")},
        **{name: METRICS[name].read(stored, None) for name in (() if diverged else SCORES)},
        **{name: record.data[name] for name in ("n_train", "n_test")},
        **{name: used[name] for name in ("device", "precision")},
        "dataset": run["data"]["name"],
        "partition": split["scheme"],
        "schedule": split.get("schedule", "together"),
        "backbone": backbone,
        "seconds": sum(record.seconds.values()),
        "trained_parameters": record.memory.get("trained_parameters"),
        "scored_on": "validation" if run["data"].get("validation") else "test",
        "tasks_learned": len(record.data["classes_seen"]),
        "template": " | ".join(run.get("template", ())),
        "protocol": run.get("protocol", "standard"),
        "diverged": diverged,
        "variant": _variant(run.get("row", "")),
        "stopped_after": stop_of(run),
        "sample": run["data"].get("sample", "first") if _is_capped(run["data"]) else "all",
        "official": record.data.get("official"),
        "retained_on": record.data.get("unseen", {}).get("label", ""),
        "key": record.key,
        "code": source.get("fingerprint", "")[:16],
        "date": source.get("date"),
        "imported": stored.imported,
        "path": stored.path,
    }


def _variant(row: str) -> str:
    """A run's `row` starts with its variant, if any, and goes on with what a table varies."""
    first = row.partition(";")[0]
    return "" if "=" in first or first in ("pruned", "student", "first task") else first


def _is_capped(data: dict[str, Any]) -> bool:
    return bool(data["train_per_class"] or data["test_per_class"])
