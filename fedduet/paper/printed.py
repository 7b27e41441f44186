"""The numbers that the paper prints. Only the report reads them, and always labels them."""

import csv
import math
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fedduet.paper.slots import Key


class Printed(NamedTuple):
    key: Key
    """Where the paper does not state a dataset, partition or number of tasks, that is empty."""
    text: str
    std: float


@cache
def printed_values() -> dict[tuple[str, ...], list[Printed]]:
    values: dict[tuple[str, ...], list[Printed]] = defaultdict(list)
    with Path(__file__).with_name("reported.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            key = Key(*(row[name] for name in Key._fields))
            values[key.table, *key[4:]].append(
                Printed(key, row["value"], float(row["std"] or math.nan))
            )
    return dict(values)


def printed(key: Key | None) -> Printed | None:
    if key is None:
        return None
    for found in printed_values().get((key.table, *key[4:]), ()):
        if all(stated in ("", own) for stated, own in zip(found.key, key, strict=True)):
            return found
    return None
