"""Passing planned work to another process, which refuses it if the code has changed meanwhile."""

import json
from pathlib import Path
from typing import Any, TypeVar

from fedduet.backbone.jobs import Anchors, DemoWeights, Features, Weights
from fedduet.data.jobs import Archive, Data, Partition
from fedduet.errors import UserError
from fedduet.federation.jobs import Run
from fedduet.files import write_text
from fedduet.job import Job
from fedduet.paper.order import Order

JOBS = (Archive, Data, Partition, Weights, DemoWeights, Features, Anchors, Run)
W = TypeVar("W", Job, Order)


def as_json(work: Job | Order) -> str:
    fields = work.model_dump(mode="json")
    return json.dumps({"kind": type(work).__name__, "key": work.key, "fields": fields})


def read_job(text: str) -> Job:
    kinds: dict[str, type[Job]] = {kind.__name__: kind for kind in JOBS}
    return _read(text, kinds)


def read_order(path: Path) -> Order:
    return _read(path.read_bytes(), {"Order": Order})


def order_file(order: Order, results: Path) -> Path:
    return results / "store" / "tables" / f"{order.name}-{order.key}.json"


def place_order(order: Order, results: Path) -> None:
    """Write the order's file if the table is due, which makes that file newer than the table."""
    if not (order_file(order, results).exists() and order.is_published(results)):
        write_text(order_file(order, results), as_json(order))


def _read(text: str | bytes, kinds: dict[str, type[W]]) -> W:
    try:
        content: dict[str, Any] = json.loads(text)
        work, planned = kinds[content["kind"]](**content["fields"]), content["key"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"this is not work that fedduet planned: {error!r}") from error
    if work.key != planned:
        raise UserError(
            f"the code has changed since this work was planned: its key was {planned}, and is now "
            f"{work.key}. Call again."
        )
    return work
