"""The run record: all that a table may know about a run. docs/formats.md describes it."""

from pathlib import Path
from typing import Any

from fedduet.files import Format
from fedduet.values import Value

FORMAT = Format("fedduet-record", 1)
ARRAYS = "arrays.npz"


class Count(Value):
    """The test images of `task` that `client` scored after learning task `step`; all from 0."""

    step: int
    task: int
    client: int
    correct: int
    total: int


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
            return cls(**FORMAT.read_json(path))
