"""Saying why runs repeat, from the records of their earlier versions."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedduet.core.errors import UserError
from fedduet.core.job import Job
from fedduet.runs.jobs import Run
from fedduet.runs.provenance import provenance, units_behind
from fedduet.runs.record import Record

CONTENT = {
    "archives": "the dataset's files changed",
    "own": "the dataset's files changed",
    "identity": "the backbone changed",
    "whole": "the backbone changed",
    "steps": "the backbone changed",
}
"""Fields whose values would tell a reader nothing."""


def explain(jobs: Iterable[Job], results: Path, also_wanted: Iterable[str] = ()) -> list[str]:
    """A line for each cause. A run with no earlier version is new, and needs none.

    A run that is among the `jobs`, or whose key is `also_wanted`, is no other's earlier version.
    """
    jobs = list(jobs)
    wanted = {*also_wanted, *(job.key for job in jobs)}
    causes: Counter[str] = Counter()
    for run in jobs:
        if isinstance(run, Run) and not run.output(results).exists():
            nearest: list[str] = min(_differences(run, results, wanted), key=len, default=[])
            causes.update(nearest)
    return [
        f"{count} {'run repeats' if count == 1 else 'runs repeat'}: {cause}"
        for cause, count in causes.most_common()
    ]


def _differences(run: Run, results: Path, wanted: Collection[str]) -> Iterator[list[str]]:
    """From each earlier version of the run, the latest first."""
    stored = run.output(results).parent.parent.glob("*/record.json")
    paths = (path for path in stored if path.parent.name not in wanted)
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime):
        try:
            record = Record.read(path)
            earlier = Run(**record.run)
        except (UserError, ValueError):
            continue
        fields = list(dict.fromkeys(_changed_fields(earlier, run)))
        if fields and earlier.row != run.row:  # another row of some table
            continue
        code = _changed_code(record.environment.get("source"), run)
        yield fields + code or ["the code changed"]


def _changed_fields(before: Job, now: Job) -> Iterator[str]:
    if type(before) is not type(now):
        yield CONTENT["identity"]
        return
    for name in sorted({*before.keyed(), *now.keyed()} - {"features", "anchors"}):
        old, new = getattr(before, name), getattr(now, name)
        if isinstance(new, Job):
            yield from _changed_fields(old, new)
        elif name == "archives":
            yield from [CONTENT[name]] * ([a.key for a in old] != [a.key for a in new])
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
