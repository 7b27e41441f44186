"""Saying why runs repeat, from the records of their earlier versions."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from fedduet.core.errors import UserError
from fedduet.core.job import Job
from fedduet.core.values import Value
from fedduet.federation.record import IMPORTED, Record
from fedduet.runs.jobs import Run
from fedduet.runs.provenance import provenance, units_behind

CONTENT = {
    "archives": "the dataset's files changed",
    "own": "the dataset's files changed",
    "identity": "the backbone changed",
    "whole": "the backbone changed",
    "steps": "the backbone changed",
}
"""Fields whose values would tell a reader nothing."""
FOLLOWING = {"features", "anchors", "unseen_features", "test_crop"}
"""Fields that change only because another one does."""
LATEST = 20
"""The most stored runs that one is compared with, field by field."""


def explain(jobs: Iterable[Job], results: Path, also_wanted: Iterable[str] = ()) -> list[str]:
    """A line for each cause. A run with no earlier version is new, and needs none.

    A run that is among the `jobs`, or whose key is `also_wanted`, is no other's earlier version.
    """
    jobs = list(jobs)
    wanted = {*also_wanted, *(job.key for job in jobs)}
    causes: Counter[str] = Counter()
    stored_in = cache(partial(_Stored, wanted=wanted))
    for run in jobs:
        if isinstance(run, Run) and not run.output(results).exists():
            causes.update(stored_in(run.output(results).parent.parent).causes(run))
    return [
        f"{count} {'run repeats' if count == 1 else 'runs repeat'}: {cause}"
        for cause, count in causes.most_common()
    ]


class _Stored:
    """The runs of one method in one setting that were trained here, and are no longer wanted."""

    def __init__(self, folder: Path, wanted: Collection[str]) -> None:
        self._by_fields: dict[str, Record] = {}
        self._by_row: dict[str, list[tuple[Run, Record]]] = defaultdict(list)
        for path in sorted(folder.glob("*/record.json"), key=lambda path: -path.stat().st_mtime):
            if path.parent.name in wanted or path.with_name(IMPORTED).exists():
                continue
            try:
                record = Record.read(path)
                earlier = Run.from_record(record.run)
            except (UserError, ValueError):
                continue
            self._by_fields.setdefault(_fields(earlier), record)
            self._by_row[earlier.row].append((earlier, record))

    def causes(self, run: Run) -> list[str]:
        """How `run` differs from the stored run that is most like it."""
        fields: list[str] = []
        if (record := self._by_fields.get(_fields(run))) is None:
            candidates = [
                (list(dict.fromkeys(_changed_fields(earlier, run))), record)
                for earlier, record in self._by_row[run.row][:LATEST]
                if _purpose(earlier) == _purpose(run)
            ]
            if not candidates:
                return []
            fields, record = min(candidates, key=lambda candidate: len(candidate[0]))
        return fields + _changed_code(record.environment.get("source"), run) or ["the code changed"]


def _purpose(run: Run) -> tuple[object, ...]:
    """A trial, a run on held-out images and a stopped run are no versions of the plain one."""
    return run.trial, bool(run.data.validation), run.stop_after_task, run.stop_after_round


def _fields(job: Job) -> str:
    """All that the key covers, apart from code."""

    def plain(value: Value) -> Any:
        return value.keyed() if isinstance(value, Job) else value.model_dump(mode="json")

    return json.dumps(job.keyed(), sort_keys=True, default=plain)


def _changed_fields(before: Job, now: Job) -> Iterator[str]:
    if type(before) is not type(now):
        yield CONTENT["identity"]
        return
    for name in sorted({*before.keyed(), *now.keyed()} - FOLLOWING):
        old, new = getattr(before, name), getattr(now, name)
        if name == "unseen":
            if (old and _fields(old)) != (new and _fields(new)):
                yield f"retained_on: {_shown(old and old.name)} → {_shown(new and new.name)}"
        elif isinstance(new, Job):
            yield from _changed_fields(old, new)
        elif name == "archives":
            if [a.key for a in old] != [a.key for a in new]:
                yield CONTENT[name]
        elif old == new:
            continue
        elif name == "settings":
            shared = (key for key in new if key in old and old[key] != new[key])
            yield from (f"{key}: {_shown(old[key])} → {_shown(new[key])}" for key in shared)
        elif name == "files":
            yield from (f"{file} changed" for file in new if old.get(file) != new[file])
        else:
            yield CONTENT.get(name, f"{name}: {_shown(old)} → {_shown(new)}")


def _changed_code(before: Mapping[str, Any] | None, run: Run) -> list[str]:
    """The edited files, apart from those in code that has kept its identity."""
    if before is None:
        return []
    now = provenance(run)
    kept: set[str] = set()
    changed: set[str] = set()
    for unit in units_behind(run):
        if unit.name in before["identities"]:
            same = before["identities"][unit.name] == now["identities"][unit.name]
            (kept if same else changed).update(unit.files())
    edited = {file for file in changed if before["files"].get(file) != now["files"][file]}
    return [f"{file} changed" for file in sorted(edited - kept or edited)]


def _shown(value: object) -> str:
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        digits, exponent = f"{value:e}".split("e")
        return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
    text = "unset" if value in (None, ()) else str(value)
    return text if len(text) < 60 else f"{text[:56]} ..."
