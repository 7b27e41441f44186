"""The run record: all that a table may know about a run. docs/formats.md describes it."""

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from fedduet.core.errors import Damaged
from fedduet.core.files import Format, sha256, write_text
from fedduet.core.values import Value
from fedduet.data.schedules import step_count
from fedduet.federation.counts import Count as Count
from fedduet.federation.counts import Counts

FORMAT = Format("fedduet-record", 3)
ARRAYS = "arrays.npz"
EMBEDDINGS = "final/features"
"""The array that Figure 6 draws. A bundle has it only if it was exported for that figure."""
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
    arrays_sha256: str | None = None
    """Of the arrays' file. Records before version 3 have none."""

    def write(self, path: Path) -> None:
        """The counts take one line, where an indented list would take one for each number."""
        text = json.dumps(self.stored() | {"counts": None}, indent=1, allow_nan=False)
        packed = json.dumps(self.counts.packed(), separators=(",", ":"))
        write_text(path, text.replace('\n "counts": null', f'\n "counts": {packed}') + "\n")

    def stored(self) -> dict[str, Any]:
        content = self.model_dump(mode="json", exclude={"counts"})
        content["counts"] = self.counts.packed()
        return FORMAT.stamp() | content | {"seal": _seal(content)}

    @classmethod
    def read(cls, path: Path) -> "Record":
        with FORMAT.reading(path):
            content = FORMAT.read_json(path)
            seal = content.pop("seal", None)
            record = cls(**content)
            if re.fullmatch("[0-9a-f]{16}", path.parent.name) and record.key != path.parent.name:
                raise ValueError(f"it is the record of another run, {record.key}")
            record._check_counts()
            record._check_against_run()
            if (seal or "arrays_sha256" in content) and seal != _seal(content):
                raise ValueError("it has been changed since it was sealed")
            return record

    def check_arrays(self, path: Path) -> None:
        """Raise `Damaged` unless the file holds this record's arrays."""
        if not path.exists():
            raise Damaged(path, ValueError("it is missing"))
        with FORMAT.reading(path):
            if self.arrays_sha256 is None:
                self._check_unsealed(FORMAT.read_arrays(path))
            elif sha256(path) != self.arrays_sha256:
                raise ValueError("it is not the file that its record was sealed with")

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
        if len(self.counts) < clients * len(due):
            raise ValueError(f"it lacks the counts of some of its {clients} clients")
        totals = np.zeros((steps, steps, clients), np.int64)
        totals[step, task, client] = total
        if self.run["partition"].get("schedule", "together") == "together":
            is_steady = totals.sum(axis=2).diagonal().all()
            is_steady &= (total == totals[task, task, client]).all()
        else:  # a step may bring no new class, and clients that join take over test images
            images = totals.max(axis=2) if self.run["evaluation"] == "full" else totals.sum(axis=2)
            is_steady = images[0, 0] and (images[step, task] == images[task, task]).all()
        if not is_steady:
            raise ValueError("a task's test images differ from step to step")

    def _check_against_run(self) -> None:
        split, steps = self.run["partition"], len(self.data["classes_seen"])
        whole = step_count(split.get("schedule", "together"), split["tasks"])
        planned = self.run.get("stop_after_task") or whole
        if steps != planned:
            raise ValueError(f"it has {steps} tasks, and its run has {planned}")
        if self.data["stream"] == "class" and steps == whole:
            step, *_, total = self.counts.array.T
            scorers = split["clients"] if self.run.get("evaluation") == "full" else 1
            if total[step == steps - 1].sum() != scorers * self.data["n_test"]:
                raise ValueError(f"its last counts are not of {self.data['n_test']} test images")

    def _check_unsealed(self, arrays: dict[str, np.ndarray]) -> None:
        """Without a checksum, the arrays must at least agree with the counts."""
        clients, seen = self.run["partition"]["clients"], self.data["classes_seen"]
        if arrays["partition"].shape != (clients, seen[-1]):
            raise ValueError("its partition is not of this run's clients and classes")
        if self.data["stream"] == "task" or "diverged" in self.data:  # these keep no ranks
            return
        step, _, client, correct, total = self.counts.array.T
        for number in range(len(seen)):
            ranks, now = arrays[f"task/{number}/image_to_text"], step == number
            right, scored = (np.bincount(client[now], values[now]) for values in (correct, total))
            # A tie for the best logit has rank 0, and may still count as wrong.
            if not np.array_equal(ranks.sum(axis=1), scored) or (ranks[:, 0] < right).any():
                raise ValueError(
                    f"its ranks after task {number + 1} contradict the record's counts"
                )


def stop_of(run: dict[str, Any]) -> str:
    """Where a record's run stopped, in words. Empty for a whole run."""
    task, round_ = run.get("stop_after_task"), run.get("stop_after_round")
    if round_:
        return f"round {round_} of task {task}"
    return f"task {task}" if task else ""


def _seal(content: dict[str, Any]) -> str:
    """A checksum of the values, whatever the file's layout. It is no signature."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
