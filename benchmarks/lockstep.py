"""A small federation of `fedduet:released` with scripted randomness, for others to repeat."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor

from fedduet.backbone.clip import Backbone
from fedduet.backbone.pretrain import PREPROCESS
from fedduet.data.source import Entry, png
from fedduet.data.store import Store, write_store
from fedduet.data.stream import class_incremental
from fedduet.federation.examples import Examples, Images
from fedduet.federation.loop import Federation
from fedduet.federation.method import Setup
from fedduet.federation.state import snapshot, within
from fedduet.methods.fedduet import METHOD
from fedduet.methods.fedduet.settings import RELEASED, Settings

CLASSES = ["cat", "oak tree", "bus", "rose", "cup", "fox", "sea", "lawn mower"]
TASKS = class_incremental(range(8), 2)
SHARDS = (138, 22)
"""Images in each task. Both leave an incomplete batch, and the first outlasts the warm-up."""
SETTINGS = Settings(
    **RELEASED | {"rounds": 4, "batch_size": 4, "bottleneck": 10, "random_crop": False}
)
IDLE = [f"semantic.fusion.{layer}.bias" for layer in ("key", "value", "output")]
"""Each adds the same to all of a softmax's inputs. So its gradient is pure rounding, which Adam
magnifies. They are not compared, and a step's logits are compared about their mean."""
Trace = dict[str, Tensor]
"""Values by "WHAT|where and when"."""


def small_clip() -> Any:
    torch.manual_seed(0)
    vision = {"image_size": 16, "patch_size": 8, "width": 64, "layers": 2}
    model = open_clip.CLIP(64, vision, {"width": 64, "layers": 2, "heads": 1}, quick_gelu=True)
    model.visual.preprocess_cfg = PREPROCESS
    return model


@contextmanager
def scripted(trace: Trace) -> Iterator[None]:
    """Notes each step's logits and loss. Dropout and noise stay on, as functions of the step."""
    steps, plain = [0], F.cross_entropy

    def cross_entropy(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
        loss, steps[0] = plain(logits, labels, **options), steps[0] + 1
        per_round = sum(size // SETTINGS.batch_size for size in SHARDS)
        parametric, _ = SETTINGS.stage((steps[0] - 1) // per_round % SETTINGS.rounds)
        stage = "parametric" if parametric else "semantic"
        trace[f"logits of a {stage} step|{steps[0]}"] = (
            logits - logits.mean(1, keepdim=True)
        ).detach()
        trace[f"loss of a {stage} step|{steps[0]}"] = loss.detach().clone()
        return loss

    def rand(shape: Any, **_: Any) -> Tensor:
        if isinstance(shape, int):  # a first dispatch takes the first prompts
            return torch.linspace(1, 0, shape)
        return (((torch.arange(shape[-1]) + steps[0]) % 5 + 0.5) / 5).expand(shape)

    def dropout(x: Tensor, p: float, training: bool, inplace: bool = False) -> Tensor:
        return x * (rand(x.shape) >= p) / (1 - p) if training else x

    def randn_like(x: Tensor) -> Tensor:
        """A router's noise repeats every four sequences, however they are batched."""
        shape = (4, x.shape[1]) if x.dim() == 2 else x.shape
        noise = torch.tensor(np.random.default_rng(steps[0]).normal(size=shape), dtype=x.dtype)
        return noise.repeat(len(x) // 4, 1) if x.dim() == 2 else noise

    with ExitStack() as stack:
        for owner, stand_in in (
            (F, cross_entropy),
            (F, dropout),
            (torch, rand),
            (torch, randn_like),
        ):
            stack.enter_context(patch.object(owner, stand_in.__name__, stand_in))
        yield


class InOrder(Examples):
    def batches(self, size: int, shuffle: np.random.Generator | None = None) -> Any:
        return super().batches(size)


class Ours:
    """Runs at once. Its inputs and first weights are then there for the other side."""

    def __init__(self) -> None:
        self.trace: Trace = {}
        self.gates: list[dict[str, Tensor]] = []
        rng, count = np.random.default_rng(0), sum(SHARDS)
        self.labels = np.concatenate([rng.choice(task.classes, count) for task in TASKS])
        patterns = rng.integers(40, 216, (8, 4, 4, 3)).repeat(4, axis=1).repeat(4, axis=2)
        noisy = patterns[self.labels] + rng.integers(-40, 40, (len(self.labels), 16, 16, 3))
        entries = [Entry(str(i), 0, partial(png, x.astype(np.uint8))) for i, x in enumerate(noisy)]
        backbone = Backbone(small_clip(), torch.device("cpu"))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "manifest.json")
            write_store(path, entries, [], classes=CLASSES)
            images = Images(Store(path), backbone)
            everything = Examples(images, np.arange(len(entries)))
            self.pixels = next(everything.batches(len(entries))).pixels
        setup = Setup(backbone, CLASSES, len(SHARDS), len(TASKS))
        self.federation = Federation(METHOD, SETTINGS, setup, seed=0)
        self.method = cast(Any, self.federation.method)
        with (
            scripted(self.trace),
            patch.object(self.method, "work", self._noting(self.method.work)),
        ):
            for task in TASKS:
                parts = np.split(task.index * count + np.arange(count), [SHARDS[0]])
                shards = [
                    InOrder(images, rows, self.labels[rows] - task.classes[0]) for rows in parts
                ]
                self.federation.learn(task, shards, partial(self._after_round, task.index))
                self._note("weights after a merge", (task.index, "end"), self._global())
                logits = self.federation.predictor(0, task.seen)(next(everything.batches(8))).logits
                self.trace[f"test logits|{task.index}"] = logits

    def _noting(self, work: Any) -> Any:
        def noted(client: Any, prompts: Tensor, shard: Examples, turn: Any) -> Any:
            if (turn.round, turn.client) == (0, 0):
                self.gates.append(within("gate", self.federation.server))
            loss, summary = work(client, prompts, shard, turn)
            place = (turn.task.index, turn.round, turn.client)
            self._note("a client's weights after a round", place, snapshot(self.method.model))
            self._note("summary", place, {"": summary})
            return loss, summary

        return noted

    def _after_round(self, task: int, round_: int) -> None:
        if round_ < SETTINGS.rounds - 1:  # the last is noted once prompt and fusion are averaged
            self._note("weights after a merge", (task, round_), self._global())
        self._note("gate after a round", (task, round_), within("gate", self.federation.server))

    def _global(self) -> dict[str, Tensor]:
        return self.method.initial | within("model", self.federation.server)

    def _note(self, what: str, place: tuple[Any, ...], values: dict[str, Tensor]) -> None:
        note(self.trace, what, place, values)


def note(trace: Trace, what: str, place: tuple[Any, ...], values: dict[str, Tensor]) -> None:
    names = sorted(name for name in values if name not in IDLE)
    trace[f"{what}|{place}"] = torch.cat([values[name].detach().flatten() for name in names])


def condensed(trace: Trace) -> dict[str, list[float]]:
    """For a test: a few fixed projections of the last value of each kind."""
    last = {key.partition("|")[0]: value.double().flatten().numpy() for key, value in trace.items()}
    return {
        what: (np.random.default_rng(0).normal(size=(4, len(values))) @ values).round(6).tolist()
        for what, values in sorted(last.items())
    }
