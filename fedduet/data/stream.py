"""The sequence of tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedduet.errors import UserError

Classes = tuple[int, ...]


@dataclass(frozen=True)
class Task:
    classes: Classes
    """The classes that training covers. A training label is a position in this tuple."""
    past: tuple[Classes, ...] = ()
    """The classes of each earlier task."""

    @property
    def index(self) -> int:
        return len(self.past)

    @property
    def earlier(self) -> Classes:
        return tuple(dict.fromkeys(label for classes in self.past for label in classes))

    @property
    def seen(self) -> Classes:
        """The classes that testing covers."""
        return tuple(dict.fromkeys(self.earlier + self.classes))


def class_incremental(order: Sequence[int], tasks: int) -> list[Task]:
    """`order` cut into tasks whose sizes differ by one class at most."""
    if tasks > len(order):
        raise UserError(f"cannot make {tasks} tasks from {len(order)} classes.")
    groups = [tuple(group.tolist()) for group in np.array_split(np.asarray(order), tasks)]
    return [Task(classes, tuple(groups[:i])) for i, classes in enumerate(groups)]
