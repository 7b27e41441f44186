"""Planning the trials of tuning: the same number for every method, scored on held-out images."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedduet.core.errors import UserError
from fedduet.core.seeds import derive
from fedduet.federation.settings import Between
from fedduet.paper.cells import usual_rows
from fedduet.paper.own_experiments import one_stream
from fedduet.paper.targets import Arm, Part, Target
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import FULL_TUNING, PEFT

TUNED = "tuned"
DRAWS = 50
"""For each trial, the attempts to find values that no earlier trial has."""


def declare(plan: Plan) -> tuple[Plan, Target]:
    tuning = plan.config.tuning
    keys = tuning.model_dump(exclude={"methods", "trials", "metric"}, exclude_none=True)
    held_out = {"seeds": plan.config.seeds[:1], "validation": plan.config.validation or 0.2}
    varied = plan.varied(held_out | keys)
    rows = tuning.methods or plan.config.methods or usual_rows(plan, FULL_TUNING + PEFT)
    searched = [row for row in rows if _space(plan, row)]
    if not searched or (tuning.methods and searched != rows):
        row = next(row for row in rows if row not in searched)
        raise UserError(f"tuning: {row} declares nothing to search. Give its About a `search`.")
    arms = tuple(
        Arm(f"{row}, trial {number}", f"trial={number}", settings, row=row)
        for row in searched
        for number, settings in enumerate(_trials(varied, row, tuning.trials), start=1)
    )
    datasets = one_stream(varied, listed=bool(tuning.datasets))
    part = Part(
        TUNED, (tuning.metric,), arms=arms, datasets=datasets, follows_reading=False, trial=True
    )
    return varied, Target("", (part,))


def _space(plan: Plan, row: str) -> dict[str, Any]:
    """Checked at its ends, so that no later draw can be refused."""
    space = dict(plan.methods.declaration(row.partition(":")[0]).about.search)
    for name, values in space.items():
        if isinstance(values, Between) and 0 < values.low < values.high < math.inf:
            values = [values.low, values.high]
        if not (isinstance(values, list | tuple | range) and values):
            raise UserError(
                f"{row} searches {name} in {values!r}. Write a list of values, or "
                "Between(low, high) with 0 < low < high."
            )
        for value in values:
            plan.settings(row, {name: value})
    return space


def _trials(plan: Plan, row: str, budget: int) -> Iterator[dict[str, Any]]:
    """First the settings in force, then random ones. A larger budget keeps the earlier trials."""
    space, rng = _space(plan, row), derive("tuning", row)

    def checked(values: dict[str, Any]) -> dict[str, Any]:
        return plan.settings(row, values).model_dump(mode="json", include=set(space))

    tried = [checked({})]
    while len(tried) < budget:
        draws = (checked({n: _draw(v, rng) for n, v in space.items()}) for _ in range(DRAWS))
        if (new := next((draw for draw in draws if draw not in tried), None)) is None:
            break  # a small space is used up
        tried.append(new)
    yield from tried


def _draw(values: Any, rng: np.random.Generator) -> Any:
    if not isinstance(values, Between):
        return values[rng.integers(len(values))]
    value = values.low * (values.high / values.low) ** rng.random()
    if isinstance(values.low, int) and isinstance(values.high, int):
        return round(value)
    return min(max(float(f"{value:.2g}"), values.low), values.high)
