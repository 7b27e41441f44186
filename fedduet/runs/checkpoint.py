"""Saving a run part-way. Random state needs no saving: it is derived from the position."""

import json
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch

from fedduet.core.errors import Damaged
from fedduet.core.files import Format
from fedduet.federation.state import State

log = logging.getLogger(__name__)
FORMAT = Format("fedduet-checkpoint", 3)
OVERHEAD = 0.05
"""The share of a run's time that saving may take."""


@dataclass(frozen=True)
class Checkpoint:
    """A run after `rounds` rounds of `task`, and perhaps after some clients' work beyond them."""

    task: int
    rounds: int
    states: dict[str, State]
    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]

    def write(self, path: Path) -> None:
        """A tensor that several states share is stored once."""
        tensors = {id(value): value for state in self.states.values() for value in state.values()}
        numbers = {identity: number for number, identity in enumerate(tensors)}
        index = {
            "task": self.task,
            "rounds": self.rounds,
            "states": {
                owner: {name: numbers[id(value)] for name, value in state.items()}
                for owner, state in self.states.items()
            },
            "dtypes": [str(value.dtype).removeprefix("torch.") for value in tensors.values()],
            "arrays": list(self.arrays),
            "facts": self.facts,
        }
        content = {"index": np.frombuffer(json.dumps(index).encode(), np.uint8)}
        for number, value in enumerate(tensors.values()):
            value = value.float() if value.dtype == torch.bfloat16 else value  # NumPy lacks it
            content[f"tensor/{number}"] = value.numpy(force=True)
        FORMAT.write_arrays(path, content | {f"array/{n}": v for n, v in self.arrays.items()})

    @classmethod
    def read(cls, path: Path) -> Self:
        content = FORMAT.read_arrays(path)
        with FORMAT.reading(path):
            index = json.loads(content["index"].tobytes())
            tensors = [
                torch.tensor(content.pop(f"tensor/{number}"), dtype=getattr(torch, dtype))
                for number, dtype in enumerate(index["dtypes"])
            ]
            states = {
                owner: {name: tensors[number] for name, number in state.items()}
                for owner, state in index["states"].items()
            }
            arrays = {name: content[f"array/{name}"] for name in index["arrays"]}
            return cls(index["task"], index["rounds"], states, arrays, index["facts"])

    def versions(self) -> list[int]:
        """These change if a tensor is overwritten in place."""
        return [value._version for state in self.states.values() for value in state.values()]


def read_if_whole(path: Path) -> Checkpoint | None:
    try:
        return Checkpoint.read(path) if path.exists() else None
    except Damaged as error:
        log.warning("%s is damaged (%s), so its work is done again.", path, error.reason)
        return None


class Checkpointer:
    """Keeps a run's one checkpoint file, and removes it when the `with` block succeeds.

    Full tuning has gigabytes of state, so a checkpoint is written only within `OVERHEAD`. If the
    last one that was offered has not been written, it is written when the run is stopped or fails.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._due = path, 0.0
        self._unsaved: tuple[Checkpoint, list[int]] | None = None

    def latest(self) -> Checkpoint | None:
        return read_if_whole(self.path)

    def is_due(self) -> bool:
        """Whether a checkpoint that is offered now would be written."""
        return time.monotonic() >= self._due

    def offer(self, checkpoint: Checkpoint) -> None:
        self._unsaved = checkpoint, checkpoint.versions()
        if self.is_due():
            started = time.monotonic()
            checkpoint.write(self.path)
            self._unsaved, self._due = None, started + (time.monotonic() - started) / OVERHEAD

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
        if kind is None:
            self.path.unlink(missing_ok=True)
        elif self._unsaved and not isinstance(error, OSError):
            checkpoint, versions = self._unsaved
            if checkpoint.versions() == versions:
                checkpoint.write(self.path)
