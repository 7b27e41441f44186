"""A federation small enough for any test: a random two-tower model and nine classes of patterns."""

import copy
import importlib
from functools import partial

import numpy as np
import open_clip
import torch

from fedduet.backbone.clip import Backbone
from fedduet.backbone.features import read_features, write_features
from fedduet.backbone.pretrain import PREPROCESS
from fedduet.data.source import Entry, png
from fedduet.data.store import Store, write_store
from fedduet.data.stream import class_incremental
from fedduet.evaluation.evaluator import Evaluator
from fedduet.federation.examples import Examples, Images
from fedduet.federation.loop import Federation
from fedduet.federation.method import Setup, Turn

ARCHITECTURE = {
    "embed_dim": 32,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 48, "layers": 3, "head_width": 24},
    "text_cfg": {"width": 16, "layers": 2, "heads": 2},
}
CLASSES = ["cat", "dog", "oak tree", "bus", "rose", "cup", "fox", "sea", "lawn mower"]
TASKS = class_incremental(range(9), 3)
SMALL = {"rounds": 2, "batch_size": 8, "lr": 3e-3, "gate_epochs": 3}


def tiny_model():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = open_clip.CLIP(**ARCHITECTURE)
    for block in model.transformer.resblocks:  # so that a prompt can steer the class texts
        block.attn.in_proj_weight.data *= 3**0.5
        block.attn.out_proj.weight.data *= 3
        block.mlp.c_proj.weight.data *= 3
    model.visual.preprocess_cfg = PREPROCESS
    return model


def pattern_store(folder, train=12, test=6, test_shift=0, stream="class"):
    """Each class is a pattern under noise. `test_shift` gives the test images wrong labels."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(30, 226, (9, 2, 2, 3)).repeat(8, axis=1).repeat(8, axis=2)

    def entries(count, shift):
        images = (patterns[:, None] + rng.integers(-30, 30, (9, count, 16, 16, 3))).astype(np.uint8)
        for c, i in np.ndindex(9, count):
            part = {"class": 0, "domain": i % 3, "task": c // 3}[stream]
            yield Entry(f"{c}_{i}.png", (c + shift) % 9, partial(png, images[c, i]), part)

    splits = list(entries(train, 0)), list(entries(test, test_shift))
    facts = {"classes": CLASSES, "class_order": list(range(9)), "stream": stream}
    write_store(folder / "manifest.json", *splits, **facts)
    return Store(folder / "manifest.json")


class World:
    def __init__(self, folder, model, copied=True, **data):
        self.store, self.model, self.copied = pattern_store(folder, **data), model, copied
        manifest = folder / "features" / "manifest.json"
        write_features(manifest, self.store, Backbone(model, torch.device("cpu")))
        names = ("image", "class_token", "mean0", "mean5", "mean11")
        self.features = {name: np.array(read_features(manifest, name)) for name in names}

    def backbone(self, device="cpu"):
        model = copy.deepcopy(self.model) if self.copied else self.model
        return Backbone(model, torch.device(device), mixed_precision=True)

    def trial(self, method, sizes=(12, 12, 12), seed=0, kind=None, device="cpu", **settings):
        return Trial(self, method, sizes, seed, kind, device, settings)


class Trial:
    """One method on clients with `sizes` images in each task. `traffic` is all that travelled."""

    def __init__(self, world, method, sizes, seed, kind, device, settings):
        module = importlib.import_module(f"fedduet.methods.{method}")
        small = {name: v for name, v in SMALL.items() if name in module.Settings.model_fields}
        self.about, self.settings = module.ABOUT, module.Settings(**small | settings)
        self.backbone, self.sizes, self.traffic = world.backbone(device), sizes, []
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

    def tap(self, direction, client, payload):
        self.traffic.append((direction, client, dict(payload)))

    def uploads(self, client=None):
        return [m for way, c, m in self.traffic if way == "up" and m and client in (None, c)]

    def shards(self, task):
        store, owners = self.images.store, np.full(len(self.images.store), -1)
        rows = np.random.default_rng(1).permutation(store.task_rows(task, test=False))
        owners[rows[: sum(self.sizes)]] = np.repeat(range(len(self.sizes)), self.sizes)
        return self.federation.shards(task, self.images, owners)

    def learn(self, tasks=1):
        for task in self.tasks[self.learned : self.learned + tasks]:
            self.federation.learn(task, self.shards(task))
            self.learned += 1
        return self

    def turn(self, task=0, round_=0, client=0):
        return Turn(self.tasks[task], round_, client, np.random.default_rng(0))

    def batch(self, task=0, client=0):
        return next(self.shards(TASKS[task])[client].batches(100))

    def train(self, task=0, round_=0, client=0, message=None):
        """One client's round, outside the loop. Returns its upload."""
        turn = self.turn(task, round_, client)
        torch.manual_seed(0)
        message = self.method.send(self.server, turn) if message is None else message
        return self.method.train(
            self.clients[client], message, self.shards(turn.task)[client], turn
        )

    def test_rows(self):
        return self.images.store.rows(self.tasks[self.learned - 1].seen, test=True)

    def logits(self, rows=None, client=0, message=None):
        """The client's test logits, after the last download or after `message`."""
        task, rows = self.tasks[self.learned - 1], self.test_rows() if rows is None else rows
        batch = next(Examples(self.images, rows).batches(len(rows)))
        with torch.no_grad():
            if message is None:
                return self.federation.predictor(client, task.seen)(batch).logits
            return self.method.predictor(self.clients[client], message, task.seen)(batch).logits

    def deployed(self, client=0):
        turn = self.turn(self.learned - 1, self.method.rounds, client)
        return dict(self.method.deploy(self.server, turn))

    def evaluator(self):
        owners = np.where(self.images.store.is_test, -1, 0)
        return Evaluator(self.images, owners, len(self.sizes), "dealt", 0, self.about)

    def score(self, evaluator=None):
        task = self.tasks[self.learned - 1]
        return (evaluator or self.evaluator()).score(task, self.federation.predictor, final=True)

    def states(self):
        return [dict(self.server), *map(dict, self.clients)]


def changed(before, after):
    return {
        n
        for n in {*before, *after}
        if n not in before or n not in after or not before[n].equal(after[n])
    }


def same(these, those):
    return not any(changed(a, b) for a, b in zip(these, those, strict=True))


def distance(a, b):
    return sum(float((a[name] - b[name]).square().sum()) for name in b) ** 0.5


def shaken(state, size=0.05):
    generator = torch.Generator().manual_seed(1)
    return {n: v + size * torch.randn(v.shape, generator=generator) for n, v in state.items()}
