"""From an experiment's `sweep` to its rows. A name is a method's setting, or else an axis."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from fedduet.core.errors import UserError
from fedduet.paper.targets import Arm
from fedduet.pipeline.plan import COMMON, Plan

BETA = ("beta", "β")
AXES = (
    "clients", "backbone", "template", "class_order", "schedule", "tasks", "train_per_class", *BETA
)  # fmt: skip
"""Keys of the configuration. Those in COMMON are axes too, and reach a method as its setting."""


def arms(plan: Plan, methods: Sequence[str], sweep: Mapping[str, Sequence[Any]]) -> Iterator[Arm]:
    fields = {row: type(plan.settings(row)).model_fields for row in methods}
    settings = {name for name in sweep if any(name in known for known in fields.values())}
    axes = [name for name in sweep if name in AXES and name not in settings]
    if set(BETA) <= set(axes):
        raise UserError("its sweep has both beta and β.")
    for row, values in product(methods, product(*sweep.values())):
        point = dict(zip(sweep, values, strict=True))
        unread = [name for name in COMMON if name in settings and name not in fields[row]]
        swept = {name: value for name, value in point.items() if name not in axes + unread}
        keys = dict(_key(name, point[name]) for name in axes)
        plan.varied(keys).settings(row, swept)
        changes = [f"{name}={value}" for name, value in point.items()]
        label, variant = ", ".join([plan.methods.label(row), *changes]), row.partition(":")[2]
        variant = ";".join(filter(None, [variant, *changes]))
        yield Arm(label, variant, swept, row=row, keys=keys, point=point)


def _key(axis: str, value: Any) -> tuple[str, Any]:
    if axis in BETA:
        return "partitions", ["iid" if str(value).lower() == "iid" else f"beta{value}"]
    return axis, [value] if axis == "tasks" else value
