"""fedduet from Python: train a run, read the finished ones, apply a model. See docs/python.md."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedduet.check.stored import store_reference
from fedduet.config import own_method_files
from fedduet.config.spelling import row_name
from fedduet.core.errors import UserError
from fedduet.data.schedules import RECORDED
from fedduet.evaluation.metrics import Accuracy, accuracy_by
from fedduet.federation.record import IMPORTED, Record
from fedduet.federation.settings import About
from fedduet.paper.cells import grid
from fedduet.paper.measures import Stored
from fedduet.paper.targets import Part
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from fedduet.plugins import notebook
from fedduet.plugins.own_methods import import_method
from fedduet.runs.bundle import record_with
from fedduet.runs.damage import set_aside
from fedduet.runs.jobs import Models

if TYPE_CHECKING:
    import pandas as pd

    from fedduet.runs.classifier import Classifier

__all__ = ["Result", "UserError", "load_model", "result", "runs", "train"]

log = logging.getLogger(__name__)
PERSONAL = ("fedduet", "fedweit", "local_only", "pfedmoap")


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

    @property
    def matrix(self) -> np.ndarray:
        """[tasks, tasks]: at (i, j) the accuracy on task j after task i, and NaN for j > i."""
        return accuracy_by(self.record.counts, "task")

    @property
    def clients(self) -> np.ndarray:
        """[tasks, clients]: each client's accuracy on the test images seen so far.

        Under `evaluation: dealt` a client scores only a random share of them. Clients with one
        model then all get its accuracy on all shares, and those with models of their own get NaN.
        """
        by_client = accuracy_by(self.record.counts, "client")
        run, data = self.record.run, self.record.data
        if run.get("evaluation", "dealt") != "dealt" or by_client.shape[1] == 1:
            return by_client
        # Earlier records do not say so, and had models by client only where that was declared.
        if data.get("personal", run["method"] in PERSONAL or "personal" in run.get("traits", ())):
            log.warning("A client's own accuracy is measured only with `evaluation: full`.")
            return np.full_like(by_client, np.nan)
        pooled = np.array(Accuracy(self.record.counts).steps)
        return np.repeat(pooled[:, None], by_client.shape[1], axis=1)


def train(
    method: str | type,
    dataset: str | Path | None = None,
    partition: str | None = None,
    tasks: int | None = None,
    seed: int | None = None,
    *,
    save: bool = False,
    config: Mapping[str, Any] | None = None,
    results: Path | str = "results",
    about: About | None = None,
) -> Result:
    """One run in this process, or its stored result. `config` takes the configuration's keys.

    What is left out is the first of its list in the configuration, or else of Table 1's.
    `method` may be a subclass of `Method`, with its `about`. Each call then trains anew.
    """
    if isinstance(method, type):
        if save:
            raise UserError("a saved model needs its method's file. Put the class in one.")
        with notebook.as_file(method, about) as file:
            own = {"own_methods": [*own_method_files(config or {}), file]}
            chosen = file.stem, dataset, partition, tasks, seed
            return train(*chosen, config={**(config or {}), **own}, results=results)
    if about:
        raise UserError(f"`about` goes with a class. {method} has the ABOUT in its file.")
    keys = ("methods", "datasets", "partitions", "tasks", "seeds")
    values = zip(keys, (method, dataset, partition, tasks, seed), strict=True)
    given = dict(config or {}) | {key: [value] for key, value in values if value is not None}
    folder = Path(results).expanduser()
    plan = Plan(given, folder)
    log.info(plan.banner())
    datasets = tuple(plan.listed_datasets[:1] or ["cifar100"])
    row = row_name(method.strip(), plan.methods)
    run = plan.run(row, *grid(plan, Part("", datasets=datasets))[0], plan.config.seeds[0])
    set_aside([run], folder)
    if run.output(folder).with_name(IMPORTED).exists() and run.output(folder).exists():
        log.info("%s: this result was imported, and not trained here.", run.name)
    elif run.output(folder).exists():
        log.info("%s: this result is stored, from an earlier call.", run.name)
    elif not notebook.is_in_use(run.method):
        store_reference(run, folder)
    models = []
    if save:
        if run.stop_after_task and run.partition.schedule in ("joining", RECORDED):
            raise UserError("only a whole run can be saved, where clients join at later steps.")
        first = ensure(Models(run=run), folder, plan.config.compute())
        import_method(run.method, run.user_code)  # so that `load_model` finds it in this process
        models = [first.with_name(f"client{c}.npz") for c in range(run.partition.clients)]
    return _result(ensure(run, folder, plan.config.compute()), models)


def runs(results: Path | str = "results") -> "pd.DataFrame":
    """A row for each finished run in a results folder or a bundle. See docs/python.md."""
    from fedduet.paper import run_table  # imports pandas

    return run_table.read(Path(results).expanduser())


def result(key: str, results: Path | str = "results") -> Result:
    """The finished run that has this key in `runs`."""
    if (path := record_with(key, Path(results).expanduser())) is None:
        raise UserError(f"no finished run in {results} has the key {key!r}.")
    return _result(path, [])


def _result(path: Path, models: list[Path]) -> Result:
    stored = Stored(path)
    steps = stored.accuracy.steps
    return Result(fmean(steps), steps[-1], steps, stored.record, path, models)


def load_model(path: Path | str, own_methods: Iterable[Path | str] | None = None) -> "Classifier":
    """A file that `train(save=True)` wrote. One of an own method needs that method's file."""
    from fedduet.runs.classifier import Classifier  # imports torch

    return Classifier(Path(path).expanduser(), map(Path, own_methods or ()))
