"""What the evaluator counts, and how it shares the test images among clients."""

from typing import Literal

from fedduet.core.values import Value

Protocol = Literal["dealt", "full", "matched"]


class Count(Value):
    """The test images of `task` that `client` scored after learning task `step`; all from 0."""

    step: int
    task: int
    client: int
    correct: int
    total: int
