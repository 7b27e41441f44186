"""What the evaluator counts, and how it shares the test images among clients."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from fedduet.core.values import Value

Protocol = Literal["dealt", "full", "matched"]


class Count(Value):
    """The test images of `task` that `client` scored after learning task `step`; all from 0."""

    step: int
    task: int
    client: int
    correct: int
    total: int


class Counts(Sequence[Count]):
    """A list of `Count` as one array with a row for each, since there are clients × tasks² / 2."""

    def __init__(self, counts: Iterable[Count | Mapping[str, int]] | np.ndarray = ()) -> None:
        if not isinstance(counts, np.ndarray | Counts):
            rows = [list(vars(Count.model_validate(count)).values()) for count in counts]
            counts = np.array(rows, np.int64).reshape(-1, 5)
        self.array: np.ndarray = counts.array if isinstance(counts, Counts) else counts

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(Counts(self.array[index]))
        return Count(**dict(zip(Count.model_fields, self.array[index].tolist(), strict=True)))

    def __add__(self, more: Iterable[Count] | np.ndarray) -> "Counts":
        return Counts(np.concatenate([self.array, Counts(more).array]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and np.array_equal(self.array, Counts(other).array)

    def packed(self) -> list[list[Any]]:
        """For a file: [step, task, correct by client, total by client] for each step and task."""
        starts = np.flatnonzero(np.diff(self.array[:, :2], axis=0).any(axis=1)) + 1
        packed = []
        for rows in np.split(self.array, starts) if len(self) else ():
            correct, total = (np.bincount(rows[:, 2], rows[:, i]).astype(int) for i in (3, 4))
            packed.append([*rows[0, :2].tolist(), correct.tolist(), total.tolist()])
        return packed

    @classmethod
    def read(cls, stored: Any) -> "Counts":
        """From `packed`, or from the dictionaries in version 1 of records and checkpoints."""
        if isinstance(stored, Counts) or not (stored and isinstance(stored[0], list)):
            return cls(stored)
        blocks = [
            np.column_stack(
                [np.tile([step, task], (len(total), 1)), range(len(total)), correct, total]
            )
            for step, task, correct, total in stored
        ]
        return cls(np.concatenate(blocks).astype(np.int64, casting="safe"))
