"""fedduet from Python: train one run, and apply a saved client's model. See docs/python.md."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from fedduet.errors import UserError
from fedduet.federation.jobs import Models
from fedduet.federation.record import Record
from fedduet.own_methods import mount
from fedduet.paper.measures import Stored
from fedduet.paper.slots import grid
from fedduet.paper.targets import Part
from fedduet.plan import Plan
from fedduet.repair import ensure, set_aside
from fedduet.spelling import row_name
from fedduet.worker import compute_with, local_threads

if TYPE_CHECKING:
    from fedduet.evaluation.classifier import Classifier

__all__ = ["Result", "UserError", "load_model", "train"]


class Result(NamedTuple):
    avg_acc: float
    last_acc: float
    steps: list[float]
    """The accuracy after each task. All are in per cent."""
    record: Record
    path: Path
    """Of the record."""
    models: list[Path]
    """One for each client, if they were to be saved."""


def train(
    method: str,
    dataset: str | Path | None = None,
    partition: str | None = None,
    tasks: int | None = None,
    seed: int | None = None,
    *,
    save: bool = False,
    config: Mapping[str, Any] | None = None,
    results: Path | str = "results",
) -> Result:
    """One run in this process, or its stored result. `config` takes the configuration's keys.

    What is left out is the first of its list in the configuration, or else of Table 1's.
    """
    keys = ("methods", "datasets", "partitions", "tasks", "seeds")
    chosen = zip(keys, (method, dataset, partition, tasks, seed), strict=True)
    given = dict(config or {}) | {key: [value] for key, value in chosen if value is not None}
    plan = Plan(given, folder := Path(results).expanduser())
    logging.getLogger(__name__).info(plan.banner())
    datasets = tuple(plan.listed_datasets[:1] or ["cifar100"])
    row = row_name(method.strip())
    run = plan.run(row, *grid(plan, Part("", datasets=datasets))[0], plan.config.seeds[0])
    set_aside([run], folder)
    models = []
    with _restored_environment():
        compute_with(plan.config.device, local_threads(plan.config), plan.config.compile)
        if save:
            first = ensure(Models(run=run), folder)
            models = [first.with_name(f"client{c}.npz") for c in range(run.partition.clients)]
        stored = Stored(run, ensure(run, folder))
    steps = stored.accuracy.steps
    return Result(fmean(steps), steps[-1], steps, stored.record, stored.path, models)


def load_model(path: Path | str, own_methods: Iterable[Path | str] | None = None) -> "Classifier":
    """A file that `train(save=True)` wrote. One of an own method needs that method's file."""
    from fedduet.evaluation.classifier import Classifier  # imports torch

    if own_methods is not None:
        mount(map(Path, own_methods))
    return Classifier(Path(path).expanduser())


@contextmanager
def _restored_environment() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
