"""`fedduet runs`: the table of finished runs, as text or CSV."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from fedduet.core.errors import UserError, unknown
from fedduet.paper import run_table
from fedduet.paper.csv_files import as_csv

NAMING = ("method", "dataset", "partition", "tasks", "seed", "scored_on")
OUTCOME = ("avg_acc", "last_acc", "forgetting", "traffic_mb", "seconds", "key")
"""Between these two stand the other columns in which the listed runs differ."""


def listing(results: Path, filters: Sequence[str], columns: Sequence[str], csv: bool) -> bytes:
    if wrong := [text for text in filters if "=" not in text]:
        raise UserError(f"a filter is NAME=VALUE, as in method=fedclip, not {wrong[0]!r}.")
    runs = run_table.read(results)
    for name, _, value in (text.partition("=") for text in filters):
        runs = run_table.where(runs, name, value) if len(runs) else runs
    if not len(runs) and not csv:
        return b"There is no such finished run.\n"
    settings = pd.DataFrame(list(runs["settings"]), runs.index)
    table = runs.assign(settings=runs["settings"].map(json.dumps))
    table = table.join(settings[settings.columns.difference(runs.columns)])
    if wrong := [name for name in columns if name not in table]:
        raise UserError(unknown("column or setting", wrong[0], table.columns))
    if not columns and not csv:
        table["settings"] = _differing_settings(runs)
        columns = [*NAMING, *_differing_columns(table), *OUTCOME]
    table = table[list(columns or run_table.COLUMNS)]
    if csv:
        return as_csv(list(table.columns), table.astype(object).where(table.notna(), "").to_numpy())
    formats = {name: "{:.2f}".format for name in (*run_table.SCORES, "seconds") if name in table}
    for name in table.select_dtypes(["object", "Int64"], exclude="str"):
        table[name] = [
            "" if value is None or value is pd.NA else str(value) for value in table[name]
        ]
    text = table.to_string(index=False, na_rep="", formatters=formats)
    return f"{text}\n".encode()


def _differing_columns(table: pd.DataFrame) -> list[str]:
    """A stop is shown even if all runs share it, since their scores are not a whole run's."""
    others = [name for name in run_table.COLUMNS if name not in (*NAMING, *OUTCOME, "path")]
    shown = {name for name in others if table[name].map(repr).nunique() > 1}
    if table["stopped_after"].any():
        shown.add("stopped_after")
    return [name for name in others if name in shown]


def _differing_settings(runs: pd.DataFrame) -> list[str]:
    """Each run's values of the settings that vary among the runs of its method and variant."""
    values = defaultdict(set)
    rows = list(zip(runs["method"], runs["variant"], runs["settings"], strict=True))
    for method, variant, settings in rows:
        for name, value in settings.items():
            values[method, variant, name].add(repr(value))
    return [
        " ".join(
            f"{name}={json.dumps(value, separators=(',', ':'))}"
            for name, value in settings.items()
            if len(values[method, variant, name]) > 1
        )
        for method, variant, settings in rows
    ]
