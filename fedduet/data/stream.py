"""The sequence of tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedduet.core.errors import UserError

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


def class_incremental(order: Sequence[int], tasks: int, initial: int | None = None) -> list[Task]:
    """`order` cut into tasks whose sizes differ by one class at most, after `initial` classes."""
    if tasks > len(order):
        raise UserError(f"tasks: cannot make {tasks} tasks from {len(order)} classes.")
    if initial is None:
        groups = np.array_split(np.asarray(order), tasks)
    elif tasks < 2 or len(order) - initial < tasks - 1:
        raise UserError(
            f"initial_classes: {initial} of {len(order)} classes in the first task do not make "
            f"{tasks} tasks in all."
        )
    else:
        first, rest = np.split(np.asarray(order), [initial])
        groups = [first, *np.array_split(rest, tasks - 1)]
    return sequence([tuple(group.tolist()) for group in groups], "class")


def reordered(usual: Sequence[int], wanted: int | Sequence[int] | None) -> Sequence[int]:
    """The `class_order` key. A seed shuffles as iCaRL's code does, so 1993 gives its order."""
    if wanted is None:
        return usual
    if isinstance(wanted, int):
        return np.random.RandomState(wanted).permutation(len(usual)).tolist()
    if sorted(wanted) != list(range(len(usual))):
        lacking = sorted(set(usual) - set(wanted))
        raise UserError(
            f"class_order must list each number from 0 to {len(usual) - 1} once. It has "
            f"{len(wanted)} entries" + (f", and lacks {lacking[0]}." if lacking else ".")
        )
    return wanted
