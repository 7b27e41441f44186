"""A job is a value that describes one stored result. Its key says where that result lives."""

import hashlib
import importlib
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from fedduet.core.compute import AUTO, Compute
from fedduet.core.identity import Unit
from fedduet.core.values import Value


class Job(Value):
    """The key hashes the job's fields, the keys of the jobs among them, and its code.

    It is part of the output's path, so an output that exists is never stale.
    """

    builder: ClassVar[str]
    """The module whose `build(job, results, compute)` writes the output."""
    unkeyed: ClassVar[frozenset[str]] = frozenset()
    """Fields that say where something is, not what it is."""
    added: ClassVar[frozenset[str]] = frozenset()
    """Fields whose default means "as before this field existed". At it they stay out of the key."""

    def modules(self) -> tuple[str, ...]:
        """The modules whose code decides the result."""
        return (self.builder,)

    def output(self, results: Path) -> Path:
        """The file that is written last, and so proves the result whole."""
        raise NotImplementedError

    @property
    def unit(self) -> Unit:
        return Unit(self.modules())

    @property
    def code(self) -> str:
        """The identity of the code that decides the result."""
        return self.unit.identity

    def keyed(self) -> dict[str, Any]:
        """The fields that the key covers."""
        declared = type(self).model_fields
        return {
            name: value
            for name, value in self._fields()
            if name not in self.unkeyed
            and not (name in self.added and value == declared[name].default)
        }

    @cached_property
    def key(self) -> str:
        text = json.dumps([self.keyed(), self.code], sort_keys=True, default=_identity)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def replaced(self, **fields: Any) -> Self:
        return type(self)(**dict(self._fields()) | fields)

    def inputs(self) -> list["Job"]:
        """The jobs whose outputs this one reads."""
        values = (v if isinstance(v, tuple) else (v,) for _, v in self._fields())
        return [item for items in values for item in items if isinstance(item, Job)]

    def lock(self, results: Path) -> Path:
        """The file that whoever builds the output holds."""
        return results / "store" / "locks" / self.key

    def build(self, results: Path, compute: Compute = AUTO) -> None:
        builder = importlib.import_module(self.builder)
        with compute.thread_limit():
            builder.build(self, results, compute)

    def _fields(self) -> Iterator[tuple[str, Any]]:
        return ((name, getattr(self, name)) for name in type(self).model_fields)


def with_inputs(jobs: Iterable[Job]) -> list[Job]:
    """The jobs and all that they need, each once and after its inputs."""
    found: dict[str, Job] = {}

    def add(job: Job) -> None:
        if job.key not in found:
            for needed in job.inputs():
                add(needed)
            found[job.key] = job

    for job in jobs:
        add(job)
    return list(found.values())


def _identity(value: Value) -> Any:
    return value.key if isinstance(value, Job) else value.model_dump(mode="json")
