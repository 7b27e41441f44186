"""The run record: all that a table may know about a run. docs/formats.md describes it."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from fedduet.core.files import Format
from fedduet.core.values import Value
from fedduet.evaluation.counts import Count

FORMAT = Format("fedduet-record", 2)
ARRAYS = "arrays.npz"
IMPORTED = "imported.txt"
"""Beside a record that `fedduet import` brought. It names the bundle."""


class Record(Value):
    key: str
    run: dict[str, Any]
    """The job, kept as plain data so that a later change to its class cannot close this record."""
    data: dict[str, Any]
    counts: list[Count]
    exchanges: list[dict[str, Any]]
    memory: dict[str, Any]
    seconds: dict[str, float]
    environment: dict[str, Any]

    def write(self, path: Path) -> None:
        FORMAT.write_json(path, self.model_dump(mode="json"))

    @classmethod
    def read(cls, path: Path) -> "Record":
        with FORMAT.reading(path):
            record = cls(**FORMAT.read_json(path))
            if re.fullmatch("[0-9a-f]{16}", path.parent.name) and record.key != path.parent.name:
                raise ValueError(f"it is the record of another run, {record.key}")
            record._check_counts()
            return record

    def _check_counts(self) -> None:
        totals: Counter[tuple[int, int]] = Counter()
        clients, steps = self.run["partition"]["clients"], len(self.data["classes_seen"])
        for count in self.counts:
            if not (0 <= count.correct <= count.total and 0 <= count.client < clients):
                raise ValueError(f"it has the impossible count {count}")
            totals[count.step, count.task] += count.total
        if len({(c.step, c.task, c.client) for c in self.counts}) < len(self.counts):
            raise ValueError("it has a count twice")
        if not steps or set(totals) != {(i, j) for i in range(steps) for j in range(i + 1)}:
            raise ValueError(f"its counts are not those of {steps} tasks")
        if any(not 0 < total == totals[task, task] for (_, task), total in totals.items()):
            raise ValueError("a task's test images differ from step to step")
