"""CSV files in which the user's text stays text."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from fedduet.paper.request import Key

if TYPE_CHECKING:
    import pandas as pd


def as_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    import pandas as pd  # slow to import, and a job needs none of it

    table = pd.DataFrame(
        [list(map(_field, row)) for row in rows], columns=list(header), dtype=object
    )
    return table.to_csv(index=False, lineterminator="\n").encode(errors="surrogateescape")


def _field(value: object) -> object:
    """Numbers get eight digits, NaN is left empty, and no text becomes a spreadsheet's formula."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.8g}"
    formula = isinstance(value, str) and re.match(r"[=+@]|-(?![\d.]+$)", value)
    return f"'{value}" if formula else value


def cells_csv(cells: "pd.DataFrame") -> bytes:
    columns = [*Key._fields, "value", "std"]
    if cells["lead"].notna().any():
        columns.append("p_holm")
    return as_csv(columns, cells.rename(columns={"p": "p_holm"})[columns].to_numpy())
