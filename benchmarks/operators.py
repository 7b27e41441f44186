"""Counts each method's work at ViT-B/16's size, without a GPU: python -m benchmarks.operators.

It prints the operator calls and the arithmetic of a method's largest step, at 10 classes a task.
With --save it writes all the counts that estimates of time and memory rest on.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.counting import at_full_width
from fedduet.core.files import write_text
from fedduet.pipeline.cost.counts import FILE, POINTS, Cost, Count, rows
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import method_names

NARROW = {"heads": 1, "gate_epochs": 1, "dimension": 64}
"""Heads do not change the counts, and the other two are the server's work."""


def settings_of(row: str) -> dict[str, Any]:
    """The paper's. Two rounds show all the steps of a method that runs the image tower."""
    plan = Plan({"preset": "paper"}, Path(), dry=True)
    settings = plan.settings(row).model_dump()
    about = plan.methods.declaration(row.partition(":")[0]).about
    shorter = {"batch_size": 16} | (
        {} if about.features and not about.runs_tower else {"rounds": 2}
    )
    return {name: (NARROW | shorter).get(name, value) for name, value in settings.items()}


def rounded(values: np.ndarray) -> Any:
    return np.vectorize(lambda value: float(f"{max(0, value):.3g}"))(values).tolist()


def main() -> None:
    known = [*method_names(), "fedduet:released"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=known, default=known)
    parser.add_argument("--save", action="store_true", help=f"update them in {FILE.name}")
    options = parser.parse_args()
    torch.set_num_threads(1)
    stored = dict(rows())
    print("| Method | Calls in task 2 | In task 10 | GFLOP in task 2 |\n|---|--:|--:|--:|")
    for row in options.methods:
        method, settings = row.partition(":")[0], settings_of(row)
        found = [at_full_width(method, settings, *point) for point in POINTS]
        early, _, late = (Count(*point["largest step"]) for point in found)
        gigaflop = (early.half + early.single) / 1e9
        print(f"| `{row}` | {early.calls:,.0f} | {late.calls:,.0f} | {gigaflop:,.0f} |", flush=True)
        stored[row] = [{name: rounded(point[name]) for name in Cost._fields} for point in found]
        if options.save:
            lines = (f"{json.dumps(name)}: {json.dumps(stored[name])}" for name in sorted(stored))
            write_text(FILE, "{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
