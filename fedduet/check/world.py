"""A federation small enough for any test: a random two-tower model and nine classes of patterns."""

import copy
import importlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import open_clip
import torch
from torch import Tensor

from fedduet.backbone.cache import FORMAT, read_features
from fedduet.backbone.clip import Backbone
from fedduet.backbone.features import write_features
from fedduet.backbone.pretrain import PREPROCESS
from fedduet.data.source import Entry, png
from fedduet.data.store import Store, write_store
from fedduet.data.stream import Task, class_incremental
from fedduet.evaluation.evaluator import Evaluator
from fedduet.federation.examples import Examples, Images
from fedduet.federation.loop import Federation
from fedduet.federation.method import Setup
from fedduet.federation.state import Message, State

ARCHITECTURE = {
    "embed_dim": 32,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 48, "layers": 3, "head_width": 24},
    "text_cfg": {"width": 16, "layers": 2, "heads": 2},
}
CLASSES = ["cat", "dog", "oak tree", "bus", "rose", "cup", "fox", "sea", "lawn mower"]
TASKS = class_incremental(range(9), 3)
SMALL = {"rounds": 2, "epochs": 1, "dimension": 128, "batch_size": 8, "lr": 3e-3, "gate_epochs": 3}


def tiny_model() -> Any:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = open_clip.CLIP(**ARCHITECTURE)
    for block in model.transformer.resblocks:  # so that a prompt can steer the class texts
        block.attn.in_proj_weight.data *= 3**0.5
        block.attn.out_proj.weight.data *= 3
        block.mlp.c_proj.weight.data *= 3
    model.visual.preprocess_cfg = PREPROCESS
    return model


def pattern_store(
    folder: Path, train: int = 12, test: int = 6, test_shift: int = 0, stream: str = "class"
) -> Store:
    """Each class is a pattern under noise. `test_shift` gives the test images wrong labels."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(30, 226, (9, 2, 2, 3)).repeat(8, axis=1).repeat(8, axis=2)

    def entries(count: int, shift: int) -> Iterator[Entry]:
        images = (patterns[:, None] + rng.integers(-30, 30, (9, count, 16, 16, 3))).astype(np.uint8)
        for c, i in np.ndindex(9, count):
            part = {"class": 0, "domain": i % 3, "task": c // 3}[stream]
            yield Entry(f"{c}_{i}.png", (c + shift) % 9, partial(png, images[c, i]), part)

    splits = list(entries(train, 0)), list(entries(test, test_shift))
    facts: dict[str, Any] = {"classes": CLASSES, "class_order": list(range(9)), "stream": stream}
    write_store(folder / "manifest.json", *splits, **facts)
    return Store(folder / "manifest.json")


class World:
    def __init__(self, folder: Path, model: Any, copied: bool = True, **data: Any) -> None:
        self.store, self.model, self.copied = pattern_store(folder, **data), model, copied
        manifest = folder / "features" / "manifest.json"
        write_features(manifest, self.store, Backbone(model, torch.device("cpu")))
        names = FORMAT.read_json(manifest)["widths"]
        self.features = {name: np.array(read_features(manifest, name)) for name in names}

    def backbone(self, device: str | torch.device = "cpu") -> Backbone:
        model = copy.deepcopy(self.model) if self.copied else self.model
        return Backbone(model, torch.device(device), mixed_precision=True)

    def trial(
        self,
        method: str,
        sizes: Sequence[int] = (12, 12, 12),
        seed: int = 0,
        kind: Any = None,
        device: str | torch.device = "cpu",
        **settings: Any,
    ) -> "Trial":
        return Trial(self, method, sizes, seed, kind, device, settings)


class Trial:
    """One method on clients with `sizes` images in each task. `traffic` is all that travelled."""

    def __init__(
        self,
        world: World,
        method: str,
        sizes: Sequence[int],
        seed: int,
        kind: Any,
        device: str | torch.device,
        settings: dict[str, Any],
    ) -> None:
        module = importlib.import_module(f"fedduet.methods.{method}")
        small = {name: v for name, v in SMALL.items() if name in module.Settings.model_fields}
        self.about, self.settings = module.ABOUT, module.Settings(**small | settings)
        self.backbone, self.sizes = world.backbone(device), sizes
        self.traffic: list[tuple[str, int, State]] = []
        self.images = Images(world.store, self.backbone, world.features.__getitem__)
        shape = (self.settings.anchor_count() or 0, self.backbone.text_width)
        anchors = 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
        setup = Setup(
            self.backbone, CLASSES, len(sizes), len(TASKS), anchors, world.store.manifest["stream"]
        )
        self.federation = Federation(kind or module.METHOD, self.settings, setup, seed, self.tap)
        self.method, self.server = self.federation.method, self.federation.server
        self.clients, self.learned = self.federation.clients, 0
        self.tasks = world.store.tasks(3)

    def tap(self, direction: str, client: int, payload: Message) -> None:
        self.traffic.append((direction, client, dict(payload)))

    def uploads(self, client: int | None = None) -> list[State]:
        return [m for way, c, m in self.traffic if way == "up" and m and client in (None, c)]

    def shards(self, task: Task) -> list[Examples]:
        store, owners = self.images.store, np.full(len(self.images.store), -1)
        rows = np.random.default_rng(1).permutation(store.task_rows(task, test=False))
        owners[rows[: sum(self.sizes)]] = np.repeat(range(len(self.sizes)), self.sizes)
        return self.federation.shards(task, self.images, owners)

    def learn(self, tasks: int = 1) -> Self:
        for task in self.tasks[self.learned : self.learned + tasks]:
            self.federation.learn(task, self.shards(task))
            self.learned += 1
        return self

    def test_rows(self) -> np.ndarray:
        return self.images.store.rows(self.tasks[self.learned - 1].seen, test=True)

    def logits(
        self, rows: np.ndarray | None = None, client: int = 0, message: Message | None = None
    ) -> Tensor:
        """The client's test logits, after the last download or after `message`."""
        task, rows = self.tasks[self.learned - 1], self.test_rows() if rows is None else rows
        batch = next(Examples(self.images, rows).batches(len(rows)))
        with torch.no_grad():
            if message is None:
                return self.federation.predictor(client, task.seen)(batch).logits
            return self.method.predictor(self.clients[client], message, task.seen)(batch).logits

    def evaluator(self) -> Evaluator:
        owners = np.where(self.images.store.is_test, -1, 0)
        return Evaluator(self.images, owners, len(self.sizes), "dealt", 0, self.about)

    def score(self, evaluator: Evaluator | None = None) -> float:
        task = self.tasks[self.learned - 1]
        return (evaluator or self.evaluator()).score(task, self.federation.predictor, final=True)

    def states(self) -> list[State]:
        return [dict(self.server), *map(dict, self.clients)]


def changed(before: Message, after: Message) -> set[str]:
    return {
        n
        for n in {*before, *after}
        if n not in before or n not in after or not before[n].equal(after[n])
    }


def same(these: Sequence[Message], those: Sequence[Message]) -> bool:
    return not any(changed(a, b) for a, b in zip(these, those, strict=True))
