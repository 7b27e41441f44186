"""Passing planned work to another process, which refuses it if the code has changed meanwhile."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedduet.backbone.jobs import Anchors, DemoWeights, Features, Pruned, Weights
from fedduet.config import Config
from fedduet.data.jobs import Archive, Data, Partition
from fedduet.errors import UserError
from fedduet.evaluation.jobs import Inversion
from fedduet.federation.jobs import Run
from fedduet.files import write_text
from fedduet.job import Job
from fedduet.own_methods import method_files, mount
from fedduet.paper.order import Order
from fedduet.plan import Plan
from fedduet.repair import set_aside
from fedduet.repeats import explain

JOBS = (Archive, Data, Partition, Weights, DemoWeights, Pruned, Features, Anchors, Run, Inversion)


def as_json(job: Job) -> str:
    fields = job.model_dump(mode="json")
    own = {"own_methods": list(map(str, method_files()))} if method_files() else {}
    return json.dumps({"kind": type(job).__name__, "key": job.key, "fields": fields} | own)


def build_options(config: Config) -> list[str]:
    """The keys that say how to compute, and so are in no job."""
    return [f"--device={config.device}", *["--compile"] * config.compile]


def read_job(text: str) -> Job:
    kinds: dict[str, type[Job]] = {kind.__name__: kind for kind in JOBS}
    with _reading():
        content = json.loads(text)
        mount(map(Path, content.get("own_methods", ())))
        job = kinds[content["kind"]](**content["fields"])
        _check(content["key"], job.key)
    return job


def order_file(order: Order) -> Path:
    """In a folder of its own, since Snakemake lists a folder once and misses later files."""
    return order.plan.results / "store" / "orders" / order.name / f"{order.key}.json"


def place_order(order: Order) -> None:
    """Write the order's file if its output is due, which makes that file the newer of the two."""
    repaired = set_aside(order.jobs.values(), order.plan.results)
    announce(order)
    if repaired or not (order_file(order).exists() and order.is_published()):
        content = {"name": order.name, "key": order.key, "config": order.plan.given}
        write_text(order_file(order), json.dumps(content, default=str))


def announce(order: Order) -> None:
    """Say why its runs repeat, apart from those that were explained for another target."""
    jobs = [job for key, job in order.jobs.items() if key not in order.plan.announced]
    order.plan.announced.update(order.jobs)
    for line in explain(jobs, order.plan.results):
        print(f"fedduet: {line}", file=sys.stderr)


def read_order(path: Path, results: Path) -> Order:
    with _reading():
        content = json.loads(path.read_bytes())
        name, key, config = content["name"], content["key"], content["config"]
    _check(key, (order := Order(Plan(config, results), name)).key)
    return order


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"this is not work that fedduet planned: {error!r}") from error


def _check(planned: str, current: str) -> None:
    if planned != current:
        raise UserError(
            f"the code or an input has changed since this work was planned: its key was {planned}, "
            f"and is now {current}. Call again."
        )
