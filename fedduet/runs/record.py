"""The run record: all that a table may know about a run. docs/formats.md describes it."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from fedduet.core.files import Format, write_text
from fedduet.core.values import Value
from fedduet.evaluation.counts import Count, Counts

__all__ = ["ARRAYS", "FORMAT", "IMPORTED", "Count", "Record"]

FORMAT = Format("fedduet-record", 2)
ARRAYS = "arrays.npz"
IMPORTED = "imported.txt"
"""Beside a record that `fedduet import` brought. It names the bundle."""


def _as_dictionaries(counts: Counts) -> list[dict[str, int]]:
    return [count.model_dump() for count in counts]


class Record(Value):
    key: str
    run: dict[str, Any]
    """The job, kept as plain data so that a later change to its class cannot close this record."""
    data: dict[str, Any]
    counts: Annotated[Counts, PlainValidator(Counts.read), PlainSerializer(_as_dictionaries)]
    exchanges: list[dict[str, Any]]
    memory: dict[str, Any]
    seconds: dict[str, float]
    environment: dict[str, Any]

    def write(self, path: Path) -> None:
        """The counts take one line, where an indented list would take one for each number."""
        text = json.dumps(self.stored() | {"counts": None}, indent=1, allow_nan=False)
        packed = json.dumps(self.counts.packed(), separators=(",", ":"))
        write_text(path, text.replace('\n "counts": null', f'\n "counts": {packed}') + "\n")

    def stored(self) -> dict[str, Any]:
        content = self.model_dump(mode="json", exclude={"counts"})
        return FORMAT.stamp() | content | {"counts": self.counts.packed()}

    @classmethod
    def read(cls, path: Path) -> "Record":
        with FORMAT.reading(path):
            record = cls(**FORMAT.read_json(path))
            if re.fullmatch("[0-9a-f]{16}", path.parent.name) and record.key != path.parent.name:
                raise ValueError(f"it is the record of another run, {record.key}")
            record._check_counts()
            return record

    def _check_counts(self) -> None:
        clients, steps = self.run["partition"]["clients"], len(self.data["classes_seen"])
        step, task, client, correct, total = self.counts.array.T
        possible = (correct >= 0) & (correct <= total) & (client >= 0) & (client < clients)
        if not possible.all():
            raise ValueError(f"it has the impossible count {self.counts[possible.argmin()]}")
        if len(np.unique(self.counts.array[:, :3], axis=0)) < len(self.counts):
            raise ValueError("it has a count twice")
        due = np.transpose(np.tril_indices(steps))
        if not steps or not np.array_equal(np.unique(self.counts.array[:, :2], axis=0), due):
            raise ValueError(f"its counts are not those of {steps} tasks")
        np.add.at(totals := np.zeros((steps, steps), np.int64), (step, task), total)
        if not (totals.diagonal().all() and (totals[step, task] == totals[task, task]).all()):
            raise ValueError("a task's test images differ from step to step")
