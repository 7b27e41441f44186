"""Writing a table from its records. Nothing here imports torch or starts a run."""

from pathlib import Path

from fedduet.federation.record import Record
from fedduet.files import write_text
from fedduet.paper.caption import caption
from fedduet.paper.cells import as_csv, cells
from fedduet.paper.latex import template
from fedduet.paper.layout import arrange
from fedduet.paper.order import Order
from fedduet.paper.targets import TARGETS


def render(order: Order, results: Path) -> None:
    target, number = TARGETS[order.name], order.name.removeprefix("table")
    records: list[Record] = []
    rows = []
    for row in order.rows:
        records += (own := [Record.read(results / path) for path in row.records])
        rows.append((row, cells(row.method, row.variant, own, target.metrics)))
    texts = {
        ".csv": as_csv(number, (cell for _, own in rows for cell in own)),
        ".tex": template("table.tex.j2").render(
            key=order.key,
            number=int(number),
            caption=caption(target, order, records),
            **arrange(target, rows)._asdict(),
        ),
    }
    for path in order.outputs(results):
        write_text(path, texts[path.suffix])
