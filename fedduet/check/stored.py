"""Reference values in files: the package's own, and those that a user's first run stores."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple, Self

from fedduet.core.files import Format, locked, write_text
from fedduet.core.identity import Unit, method_unit
from fedduet.core.job import Job
from fedduet.plugins.own_methods import forget_user_code, method_paths
from fedduet.plugins.registry import Methods
from fedduet.runs.jobs import Run

log = logging.getLogger(__name__)
FORMAT = Format("fedduet-reference", 1)
SHIPPED = Path(__file__).with_name("values")


class Reference(NamedTuple):
    """What one unit of code computed when it got its identity."""

    identity: str
    files: dict[str, str]
    """The hash of each of its files, as they were when it was last kept."""
    cases: dict[str, dict[str, Any]]
    """By name, each case with its `values`."""

    @classmethod
    def of(cls, unit: Unit, cases: dict[str, dict[str, Any]]) -> Self:
        return cls(unit.identity, short_hashes(unit), cases)

    @classmethod
    def read(cls, path: Path) -> Self:
        with FORMAT.reading(path):
            return cls(**FORMAT.read_json(path))

    def write(self, path: Path) -> None:
        """A case takes one line, so that a difference shows which cases have changed."""
        head = json.dumps(FORMAT.stamp() | {"identity": self.identity, "files": self.files})
        lines = (f"{json.dumps(name)}: {json.dumps(case)}" for name, case in self.cases.items())
        write_text(path, head.removesuffix("}") + ', "cases": {\n' + ",\n".join(lines) + "\n}}\n")


def short_hashes(unit: Unit) -> dict[str, str]:
    return {name: value[:8] for name, value in sorted(unit.files().items())}


def reference_file(unit: Unit, results: Path) -> Path:
    """Where the reference of the unit's present code belongs."""
    if not unit.user_code:
        return SHIPPED / f"{unit.name}.json"
    return results / "references" / unit.name / f"{unit.identity[:16]}.json"


def latest_reference(unit: Unit, results: Path) -> Reference | None:
    """For a user's method, that of its present version, or else of the one which ran last."""
    path = reference_file(unit, results)
    if unit.user_code and not path.exists():
        versions = path.parent.glob("*.json")
        path = max(versions, key=lambda version: version.stat().st_mtime, default=path)
    return Reference.read(path) if path.exists() else None


def store_reference(job: Job, results: Path) -> None:
    """Before a user's method trains, note what it computes, so that a later edit can be kept."""
    if not (isinstance(job, Run) and job.user_code):
        return
    path = reference_file(job.unit, results)
    with locked(results / "store" / "locks" / path.stem):
        if path.exists():
            path.touch()
            return
        methods = Methods(method_paths(job.user_code))
        if method_unit(job.method, methods.user_code(job.method)) != job.unit:
            return  # it has been edited since it was planned, and the run will say so
        from fedduet.check.references import references  # imports torch

        log.info("%s: storing its reference values, once after each edit", job.method)
        with references(methods.files.values()) as runs:
            Reference.of(job.unit, runs.outcomes(job.unit.name)).write(path)
        forget_user_code(job.user_code)  # the run starts with fresh global variables
