"""STSA (Guan et al., "STSA: Federated Class-Incremental Learning via Spatial-Temporal Statistics
Aggregation", arXiv 2506.01327).

The first task trains adapters beside the image tower's MLPs with FedAvg, under a cosine head. They
are then frozen. In every task, clients send sums of random ReLU features, and the server solves a
ridge regression. `stsa:efficient` is STSA-E, whose server estimates Σxxᵀ from class sums alone.

Departures: the tower is CLIP's, not an ImageNet-21k ViT; images are not augmented unless
`random_crop` is set; an adapter's start is torch's default for a linear layer.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedduet.backbone.blocks import Attached
from fedduet.data.stream import Classes
from fedduet.federation.examples import INFERENCE_BATCH, Batch, Examples
from fedduet.federation.method import Exchange, Method, Prediction, Predictor, Setup, Turn
from fedduet.federation.settings import About, Between, Optimiser, TrainSettings
from fedduet.federation.state import (
    Message,
    Replies,
    State,
    average_uploads,
    keep,
    restore,
    snapshot,
    under,
    within,
)
from fedduet.federation.training import Losses, fit

ABOUT = About(
    "STSA",
    template=False,
    variants={"efficient": {"groups": 5}},
    search={"lr": Between(1e-4, 0.1), "penalty": Between(1e2, 1e7)},
)
ADAPTER_SCALE, ADAPTER_DROPOUT = 0.1, 0.1


class Settings(TrainSettings):
    """Its rounds are those of the first task. In later tasks they are empty."""

    epochs: PositiveInt = 2
    batch_size: PositiveInt = 128
    optimiser: Optimiser = "sgd"
    lr: PositiveFloat = 0.04
    weight_decay: NonNegativeFloat = 5e-4
    bottleneck: PositiveInt = 64
    dimension: PositiveInt = 1250
    """Of the random features."""
    penalty: PositiveFloat = 1e6
    groups: int | None = Field(None, ge=2)
    """A client sends the class sums of so many parts of its images, in place of Σxxᵀ."""


def estimate_gram(sums: Tensor, counts: Tensor) -> Tensor:
    """Σxxᵀ from how the class sums [G, K, M] of G groups, with `counts` [G, K], scatter."""
    groups, sizes, totals = len(sums), counts.sum(dim=0), sums.sum(dim=0)
    spread = ((sizes - 1) / (groups - 1)).clamp_min(0) / counts.clamp_min(1)
    overlap = ((sizes - groups) / (groups - 1)).clamp_min(0) / sizes.clamp_min(1)
    each = sums.flatten(0, 1)
    return each.T @ (spread.flatten()[:, None] * each) - totals.T @ (overlap[:, None] * totals)


class Adapted(nn.Module):
    """The adapters, and the cosine head that trains them."""

    def __init__(self, width: int, depth: int, bottleneck: int, classes: int) -> None:
        super().__init__()
        self.adapters = nn.ModuleList()
        for _ in range(depth):
            down, up = nn.Linear(width, bottleneck), nn.Linear(bottleneck, width)
            for zeros in (down.bias, up.weight, up.bias):
                nn.init.zeros_(zeros)
            self.adapters.append(nn.Sequential(down, nn.ReLU(), nn.Dropout(ADAPTER_DROPOUT), up))
        self.head = nn.Parameter(torch.empty(classes, width).uniform_(-1, 1) / width**0.5)
        self.sharpness = nn.Parameter(torch.ones(()))


class Stsa(Method[Settings]):
    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        width, depth = self.backbone.image_width, self.backbone.image_depth
        self.model = Adapted(width, depth, settings.bottleneck, len(setup.classes)).to(self.device)
        # It follows from the seed, so it need not travel.
        self.projection = torch.randn(width, settings.dimension).to(self.device)

    def token(self, batch: Batch) -> Tensor:
        adapters: Any = self.model.adapters
        attached = Attached(beside=lambda block, h, _: ADAPTER_SCALE * adapters[block](h))
        return self.backbone.class_token(self.backbone.image_tokens(batch.pixels), attached)

    def features(self, batch: Batch) -> Tensor:
        return (self.token(batch) @ self.projection).relu()

    def start(self) -> State:
        gram = torch.zeros((self.settings.dimension,) * 2, dtype=torch.float64)
        sums = gram.new_zeros(len(self.setup.classes), len(gram))
        return under("model", snapshot(self.model)) | {"gram": gram, "sums": sums}

    def send(self, server: State, turn: Turn) -> Message:
        return under("model", within("model", server))

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        if turn.task.index:
            return {}
        model = self.model.train()
        restore(model, within("model", message))
        rows = torch.tensor(turn.task.classes, device=self.device)

        def losses(batch: Batch) -> Losses:
            cosines = F.normalize(self.token(batch)) @ F.normalize(model.head[rows]).T
            return {"cross_entropy": F.cross_entropy(model.sharpness * cosines, batch.labels)}

        decay = (1 + math.cos(math.pi * turn.round / self.rounds)) / 2
        fit(model.parameters(), losses, shard, turn, self.settings, rate=lambda step: decay)
        return under("model", snapshot(model))

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        server.update(average_uploads(replies, "model", by_count=False))

    def closing(self) -> list[Exchange]:
        return [Exchange("statistics", self.statistics, self.send, self.solve)]

    @torch.no_grad()
    def statistics(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        restore(self.model.eval(), within("model", message))
        x = torch.cat([self.features(batch) for batch in shard.batches(INFERENCE_BATCH)]).double()
        members = F.one_hot(shard.labels, len(turn.task.classes)).double()
        if not (groups := self.settings.groups):
            return {"gram": keep(x.T @ x), "sums": keep(members.T @ x)}
        order = torch.from_numpy(turn.rng.permutation(len(x))).to(self.device)
        parts = [(members[part], x[part]) for part in order.tensor_split(groups)]
        return {
            "group_sums": keep(torch.stack([of_class.T @ rows for of_class, rows in parts])),
            "group_counts": keep(torch.stack([of_class.sum(dim=0) for of_class, _ in parts])),
        }

    def solve(self, server: State, replies: Replies, turn: Turn) -> None:
        uploads = list(replies.values())
        if self.settings.groups:
            sums, counts = (
                torch.cat([u[n] for u in uploads]) for n in ("group_sums", "group_counts")
            )
            uploads = [{"gram": estimate_gram(sums, counts), "sums": sums.sum(dim=0)}]
        for upload in uploads:
            server["gram"] = server["gram"] + upload["gram"]
            classes = torch.tensor(turn.task.classes)
            server["sums"] = server["sums"].index_add(0, classes, upload["sums"])
        ridge = server["gram"] + self.settings.penalty * torch.eye(len(server["gram"]))
        server["weights"] = torch.linalg.solve(ridge, server["sums"].T).T.float()

    def deploy(self, server: State, turn: Turn) -> Message:
        rows = {f"weights/{label}": server["weights"][label].clone() for label in turn.task.seen}
        return {**self.send(server, turn), **rows}

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        restore(self.model.eval(), within("model", message))
        weights = torch.stack([message[f"weights/{label}"] for label in classes]).to(self.device)

        def predict(batch: Batch) -> Prediction:
            x = self.features(batch)
            return Prediction(F.normalize(x) @ F.normalize(weights).T, x, weights)

        return predict


METHOD = Stsa
