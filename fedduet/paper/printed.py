"""The numbers that the paper prints. Only the report reads them, and always labels them."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from fedduet.paper.request import Key


class Printed(NamedTuple):
    key: Key
    """Where the paper does not state a dataset, partition or number of tasks, that is empty."""
    text: str
    std: float


@cache
def printed_values() -> dict[tuple[str, ...], list[Printed]]:
    table = pd.read_csv(Path(__file__).with_name("reported.csv"), dtype=str, keep_default_na=False)
    keys = map(Key._make, table[list(Key._fields)].to_numpy())
    table["printed"] = pd.Series(
        list(map(Printed, keys, table["value"], pd.to_numeric(table["std"])))
    )
    groups = table.groupby(["table", "method", "variant", "metric"])["printed"]
    return {tuple(map(str, key)): list(group) for key, group in groups}


def printed(key: Key | None) -> Printed | None:
    if key is None:
        return None
    for found in printed_values().get((key.table, *key[4:]), ()):
        if all(stated in ("", wanted) for stated, wanted in zip(found.key, key, strict=True)):
            return found
    return None
