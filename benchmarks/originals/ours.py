"""Our side: a tiny federation of each baseline, with scripted randomness, for others to repeat."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks.lockstep import InOrder
from fedduet.backbone.pretrain import PREPROCESS
from fedduet.check.world import CLASSES, TASKS, World
from fedduet.federation.method import Turn
from fedduet.federation.state import Message, State

WIDTH, BATCH, CLIENTS, PER_TASK = 64, 6, 3, 3
SHARDS = (15, 9, 12)
"""Each client's images in a task. They hold all its classes, and two end in an incomplete batch."""
NAMES = [name.replace(" ", "_") for name in CLASSES]
SETTINGS: dict[str, dict[str, Any]] = {
    "fedclip": {"rounds": 2},
    "pfedmoap": {"rounds": 2, "epochs": 2},
    "moafcl": {"rounds": 1, "gate_epochs": 5, "gate_noise": 0},
    "fedweit": {"rounds": 2, "epochs": 2},
    "fedknow": {"rounds": 1, "epochs": 4, "dropout": 0},
    "fed_cprompt": {"rounds": 2, "epochs": 2, "components": 6},
    "powder": {"rounds": 2, "epochs": 3, "components": 2},
    "fedavg": {"rounds": 2, "keeps_last": True, "warmup_steps": None},
}
"""All other settings are our defaults, and the originals get theirs from their own code."""
UPLOAD, MERGE, LOGITS = "a client's weights after a round", "weights after a merge", "test logits"
Place = tuple[int, ...]
Trace = dict[tuple[str, Place], State]
"""By what it is and its (task, round, client), some tensors under our names."""


def small_clip() -> Any:
    """Its image tower has twelve blocks, since the originals prompt blocks by number."""
    vision = {"image_size": 16, "patch_size": 8, "width": WIDTH, "layers": 12}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        text = {"width": WIDTH, "layers": 2, "heads": 1}
        model = open_clip.CLIP(WIDTH, vision, text, quick_gelu=True)
    model.visual.preprocess_cfg = PREPROCESS
    return model


@contextmanager
def scripted(drops: bool) -> Iterator[None]:
    """Dropout, uniform draws and shuffles give the same on both sides."""

    def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        kept = (torch.arange(x.shape[-1]) % 10 + 0.5) / 10 >= p
        return x * kept / (1 - p) if training and drops else x

    def rand(size: int) -> Tensor:
        return torch.linspace(0.2, 0.8, size)

    with ExitStack() as stack:
        stack.enter_context(patch.object(F, "dropout", dropout))
        stack.enter_context(patch.object(torch, "rand", rand))
        stack.enter_context(patch.object(torch, "randperm", torch.arange))
        yield


class Ours:
    """Runs at once. Its inputs and its random starts are then there for the other side.

    With `nudged`, the backbone's weights change in their last bit, which shows what rounding does.
    """

    def __init__(self, method: str, nudged: bool = False) -> None:
        self.trace: Trace = {}
        self.servers: dict[int, State] = {}
        """Before each task's first round."""
        self.starts: dict[Place, list[Tensor]] = {}
        """The parameters that a client's round began with."""
        self._moves: dict[int, list[float]] = defaultdict(list)
        module = import_module(f"fedduet.methods.{method}")
        self.settings = module.Settings(**SETTINGS[method], batch_size=BATCH)
        self.drops = SETTINGS[method].get("dropout") != 0
        model = small_clip()
        for parameter in model.parameters() if nudged else ():
            parameter.data *= 1 + torch.finfo(torch.float32).eps
        with tempfile.TemporaryDirectory() as folder:
            world = World(Path(folder), model)
            self._trial = world.trial(method, SHARDS, **dict(self.settings))
            self.method: Any = self._trial.method
            if method in ("fedclip", "fedavg"):  # as under `protocol: authors`
                texts = [module.ABOUT.authors_template]
                self.method.setup = replace(self.method.setup, templates=texts, underscores=True)
            self._store, images = world.store, self._trial.images
            everything = InOrder(images, np.arange(len(world.store)))
            self._pixels = next(everything.batches(len(everything))).pixels
            with scripted(self.drops):
                self._learn()

    def batches(
        self, task: int, client: int, only: int | None = None
    ) -> list[tuple[Tensor, Tensor]]:
        """A client's pixels and labels, or those of `only` one class. Labels are the dataset's."""
        rows = self._rows(task, client)
        if only is not None:
            rows = rows[self._store.labels[rows] == only]
        parts = np.split(rows, range(BATCH, len(rows), BATCH))
        return [(self._pixels[part], torch.tensor(self._store.labels[part])) for part in parts]

    def test_batch(self, task: int) -> tuple[Tensor, Tensor]:
        rows = self._store.rows(TASKS[task].seen, test=True)
        return self._pixels[rows], torch.tensor(self._store.labels[rows])

    def scaled(self, what: str, place: Place, values: Message) -> Tensor:
        """As one vector. Weights are in units of how far a round moves a client's, and the rest in
        units of our own vector's length. So no difference looks small because training is slow."""
        if "weights" in what:
            return _vector(values) / float(np.mean(self._moves[place[0]]))
        return _vector(values) / _vector(self.found(what, place, values)).norm()

    def found(self, what: str, place: Place, names: Iterable[str]) -> State:
        """Our values. One that has no entry of its own is among what a task leaves."""
        values = self.trace.get((what, place)) or self.trace["task", place[:1]]
        return {name: values[name] for name in names}

    def _rows(self, task: int, client: int) -> np.ndarray:
        in_turn = self._store.task_rows(TASKS[task], test=False).reshape(PER_TASK, -1).T.flatten()
        return np.split(in_turn, np.cumsum(SHARDS))[client]

    def _learn(self) -> None:
        trial, labels = self._trial, self._store.labels
        self.method.train = partial(self._train, self.method.train)
        for number, task in enumerate(TASKS):
            held = [self._rows(number, client) for client in range(CLIENTS)]
            shards = [InOrder(trial.images, rows, labels[rows] % PER_TASK) for rows in held]
            trial.federation.learn(task, shards, partial(self._after_round, number))
            trial.learned += 1
            left = dict(trial.server)
            for client, state in enumerate(trial.clients):
                self.trace[LOGITS, (number, client)] = {"": trial.logits(client=client)}
                left |= {f"client/{client}/{name}": value for name, value in state.items()}
            self.trace["task", (number,)] = left

    def _train(self, train: Any, state: State, message: Message, shard: Any, turn: Turn) -> Message:
        first: dict[Tensor, Tensor] = {}

        def before_step(optimiser: torch.optim.Optimizer, *_: object) -> None:
            for group in optimiser.param_groups:
                first.update({p: p.detach().clone() for p in group["params"] if p not in first})

        self.servers.setdefault(turn.task.index, dict(self._trial.server))
        with register_optimizer_step_pre_hook(before_step):
            reply = train(state, message, shard, turn)
        place = (turn.task.index, turn.round, turn.client)
        moves = [(now.detach() - then).flatten() for now, then in first.items()]
        self._moves[turn.task.index].append(float(torch.cat(moves).norm()))
        self.starts[place], self.trace[UPLOAD, place] = list(first.values()), {**state, **reply}
        return reply

    def _after_round(self, task: int, round_: int) -> None:
        self.trace[MERGE, (task, round_)] = dict(self._trial.server)


def _vector(values: Message) -> Tensor:
    return torch.cat([values[name].detach().flatten() for name in sorted(values)]).double()


def projections(vector: Tensor) -> list[float]:
    """For a test. Each of these moves by about as much as the vector does."""
    directions = np.random.default_rng(0).normal(size=(6, len(vector)))
    return (directions @ vector.numpy()).round(5).tolist()
