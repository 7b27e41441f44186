"""`fedduet runs`: the table of finished runs, as text or CSV."""

import json
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from fedduet.core.errors import UserError, unknown
from fedduet.paper import run_table
from fedduet.paper.cells import as_csv

BRIEF = (
    "method", "dataset", "partition", "tasks", "seed", "scored_on", "avg_acc", "last_acc",
    "forgetting", "traffic_mb", "seconds", "key",
)  # fmt: skip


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
    table = table[list(columns or (run_table.COLUMNS if csv else BRIEF))]
    if csv:
        return as_csv(list(table.columns), table.astype(object).where(table.notna(), "").to_numpy())
    formats = {name: "{:.2f}".format for name in (*run_table.SCORES, "seconds") if name in table}
    text = table.to_string(index=False, na_rep="", formatters=formats)
    return f"{text}\n".encode()
