"""Showing a run's losses and accuracy by round, in TensorBoard or Weights & Biases.

No key covers this module, and no failure in it ends a run.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from fedduet.data.stream import Task
from fedduet.evaluation.evaluator import Evaluator
from fedduet.federation.loop import Federation
from fedduet.runs.jobs import Run

log = logging.getLogger(__name__)
SAMPLE = 200
"""Test images in the accuracy after a round. All of them could cost more than the round."""
WANDB_SECONDS = 15


class Board(NamedTuple):
    write: Callable[[dict[str, float], int], None]
    close: Callable[[], object]


def tensorboard(run: Run, folder: Path, first_step: int) -> Board:
    from torch.utils.tensorboard import SummaryWriter

    # Rounds that a stopped run had shown but not saved are hidden.
    writer = SummaryWriter(str(folder / run.name / run.key), purge_step=first_step)

    def write(values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    return Board(write, writer.close)


def wandb(run: Run, folder: Path, first_step: int) -> Board:
    import wandb

    folder.mkdir(parents=True, exist_ok=True)
    split = run.partition.model_dump(include={"scheme", "tasks", "clients", "seed"})
    start = partial(
        wandb.init,
        project=os.getenv("WANDB_PROJECT", "fedduet"),
        dir=folder,
        id=run.key,
        resume="allow",
        name=run.name,
        group=run.method,
        config={"method": run.method, "dataset": run.data.name, **split, "settings": run.settings},
        settings=wandb.Settings(console="off", init_timeout=WANDB_SECONDS),
    )
    try:
        shown = start()
    except wandb.errors.CommError:  # many clusters' nodes have no network
        log.warning("W&B does not answer. Upload this run later, with `wandb sync`.")
        shown = start(mode="offline")
    shown.define_metric("*", step_metric="round")
    return Board(lambda values, step: shown.log(values | {"round": step}), shown.finish)


BOARDS = {"tensorboard": tensorboard, "wandb": wandb}


class Tracker:
    """A step is a round, counted from 1 across the tasks."""

    def __init__(
        self,
        run: Run,
        federation: Federation,
        evaluator: Evaluator,
        results: Path,
        names: Sequence[str],
    ) -> None:
        self._run, self._federation, self._evaluator = run, federation, evaluator
        self._results, self._names = results, list(names)
        self._boards: dict[str, Board] = {}
        self._previews = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name, board in self._boards.items():
            with self._guarded(name):
                board.close()

    def after_round(self, task: Task, round_: int, scored: Task) -> None:
        if not self._names:
            return
        federation, noted = self._federation, defaultdict(list)
        for entry in federation.log:
            if (entry["task"], entry["round"]) != (task.index, round_):
                continue
            for notes in entry["notes"].values():
                for name, value in notes.items():
                    noted[f"{entry['exchange']}/{name}"].append(value)
        values = {name: fmean(by_client) for name, by_client in noted.items()}
        try:
            if self._previews:
                preview = partial(federation.preview, task)
                values["accuracy/sample"] = self._evaluator.sample(scored, preview, SAMPLE)
        except Exception as error:  # some methods can predict only when a task has closed
            log.warning("There is no accuracy by round to track: %r", error)
            self._previews = False
        self._write(values, task.index * self._rounds + round_ + 1)

    def after_task(self, task: Task, accuracy: float) -> None:
        rounds = self._rounds
        if task.index == self._run.steps - 1:
            rounds = self._run.stop_after_round or rounds
        self._write({"accuracy/after task": accuracy}, task.index * self._rounds + rounds)

    @property
    def _rounds(self) -> int:
        return max(1, self._federation.method.rounds)

    def _write(self, values: dict[str, float], step: int) -> None:
        for name in list(self._names):
            with self._guarded(name):
                if name not in self._boards:
                    self._boards[name] = BOARDS[name](self._run, self._results / name, step)
                self._boards[name].write(values, step)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("The run goes on without %s, which failed: %r", name, error)
            self._names = [other for other in self._names if other != name]
