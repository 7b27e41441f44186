"""The sequence of tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedduet.errors import UserError

Classes = tuple[int, ...]
Stream = Literal["class", "domain", "task"]
"""What a new task brings: new classes; a new domain of the same classes; or new classes whose task
is named at test time."""


@dataclass(frozen=True)
class Task:
    classes: Classes
    """The classes that training covers. A training label is a position in this tuple."""
    past: tuple[Classes, ...] = ()
    """The classes of each earlier task."""
    stream: Stream = "class"

    @property
    def index(self) -> int:
        return len(self.past)

    @property
    def earlier(self) -> Classes:
        return tuple(dict.fromkeys(label for classes in self.past for label in classes))

    @property
    def seen(self) -> Classes:
        return tuple(dict.fromkeys(self.earlier + self.classes))

    @property
    def so_far(self) -> list["Task"]:
        """The earlier tasks, and this one."""
        return sequence([*self.past, self.classes], self.stream)


def sequence(groups: Sequence[Classes], stream: Stream) -> list[Task]:
    return [Task(classes, tuple(groups[:i]), stream) for i, classes in enumerate(groups)]


def class_incremental(order: Sequence[int], tasks: int) -> list[Task]:
    """`order` cut into tasks whose sizes differ by one class at most."""
    if tasks > len(order):
        raise UserError(f"tasks: cannot make {tasks} tasks from {len(order)} classes.")
    return sequence([tuple(g.tolist()) for g in np.array_split(np.asarray(order), tasks)], "class")
