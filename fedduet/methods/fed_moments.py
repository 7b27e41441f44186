"""Federated moments: ridge regression on several frozen layers, helped by CLIP's texts.

Once a task, each client sends Σxxᵀ and each class's Σx, and the server solves for a classifier.
Sums add over clients and tasks, so it is the pooled solution under any partition, and nothing is
forgotten. docs/fed-moments.md has the credits and the proof of the privacy guarantee.
"""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from open_clip.zero_shot_metadata import SIMPLE_IMAGENET_TEMPLATES
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from fedduet.data.stream import Classes, Task
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Exchange, Method, Prediction, Predictor, Setup, Turn
from fedduet.federation.settings import About, Between, MethodSettings
from fedduet.federation.state import Message, Replies, State
from fedduet.methods._privacy import gaussian_sigma, noised
from fedduet.methods._triangle import pack, unpack

ABOUT = About(
    "Federated moments",
    features=True,
    reference=True,
    search={"penalty": Between(30.0, 3000.0), "text_weight": Between(0.2, 5.0)},
)
TEMPLATES = ["a photo of a {}.", *(template("{}") for template in SIMPLE_IMAGENET_TEMPLATES)]
BATCH = 4096
FEW = 96
"""With so many images a class the texts count double, and with fewer still more."""
OPENING_SHARES = {"total": 0.19, "size": 0.01}
SHARES = {"gram": 0.3, "sums": 0.68, "count": 0.01, "agreement": 0.01}
"""Of the privacy budget. In the first task, these divide what the opening has left."""
Layer = Literal["last1", "last2", "last3", "last4", "mean0", "mean5", "mean11"]


class Settings(MethodSettings):
    layers: tuple[Layer, ...] | None = Field(None, min_length=1)
    """None: two class tokens and two token means. With `epsilon`, the last class token alone."""
    penalty: PositiveFloat = 300
    """On standardised features."""
    text_weight: NonNegativeFloat = 1
    gram_type: Literal["int8", "int16", "int32"] = "int16"
    epsilon: float | None = Field(None, gt=0, le=1000)
    """All that a client sends is (ε, δ)-private for one image. None: the sums are exact."""
    delta: float = Field(1e-5, ge=1e-15, lt=1)
    repeatable_noise: bool = False
    """Draw the noise from the run's seed. Anyone can then remove it, so it is a simulation only."""


class FedMoments(Method[Settings]):
    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, replace(setup, templates=setup.templates or TEMPLATES))
        usual = ("last1",) if settings.epsilon else ("last1", "last3", "mean11", "mean5")
        self.layers = settings.layers or usual
        self.width = len(self.layers) * self.backbone.image_width
        self._encoded: dict[int, Tensor] = {}

    @property
    def rounds(self) -> int:
        return 1

    def features(self, batch: Batch, centre: Tensor | float = 0) -> Tensor:
        """[B, width], of length 1 at most: each layer made unit, centred, and made unit again."""
        layers = torch.stack([batch.frozen(name) for name in self.layers], dim=1).double()
        layers = F.normalize(F.normalize(layers, dim=-1) - centre, dim=-1)
        return layers.flatten(1) / len(self.layers) ** 0.5

    def texts(self, classes: Classes) -> Tensor:
        """Unit features [K, D]. Each class is encoded once."""
        if new := tuple(label for label in classes if label not in self._encoded):
            self._encoded.update(zip(new, F.normalize(self.template(new)), strict=True))
        return torch.stack([self._encoded[label] for label in classes])

    def sigma(self, statistic: str, turn: Turn) -> float:
        if self.settings.epsilon is None:
            return 0
        left = 1 - sum(OPENING_SHARES.values()) if turn.task.index == 0 else 1
        share = OPENING_SHARES.get(statistic) or left * SHARES[statistic]
        return gaussian_sigma(self.settings.epsilon, self.settings.delta) / share**0.5

    def release(self, statistics: State, turn: Turn) -> State:
        """The only way out of a client. One image moves each statistic by 1 at most, in L2."""
        rng = turn.rng if self.settings.repeatable_noise else np.random.default_rng()
        return {name: noised(s, self.sigma(name, turn), rng) for name, s in statistics.items()}

    def start(self) -> State:
        gram = torch.zeros(self.width, self.width, dtype=torch.float64)
        return {
            "centre": torch.zeros(len(self.layers), self.backbone.image_width),
            "gram": gram,
            "sums": gram.new_zeros(len(self.setup.classes), self.width),
            "count": gram.new_zeros(()),
            "agreement": gram.new_zeros(()),
            "noise_variance": gram.new_zeros(()),
        }

    def opening(self) -> list[Exchange]:
        """The first task's mean becomes the centre. A layer's vectors all point much the same way,
        and that common part would use up the bound on their length."""

        def work(client: State, message: Message, shard: Examples, turn: Turn) -> Message:
            if turn.task.index:
                return {}
            total = torch.stack([self.features(b).sum(dim=0) for b in shard.batches(BATCH)])
            return self.release({"total": total.sum(dim=0), "size": shard.count}, turn)

        def merge(server: State, replies: Replies, turn: Turn) -> None:
            if not turn.task.index:
                total, size = (_total(replies, name) for name in ("total", "size"))
                mean = total.view(len(self.layers), -1) / size.clamp_min(1)
                server["centre"] = (mean * len(self.layers) ** 0.5).float()

        return [Exchange("centre", work, merge=merge)]

    def send(self, server: State, turn: Turn) -> Message:
        return {"centre": server["centre"]}

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        gram = torch.zeros(self.width, self.width, dtype=torch.float64, device=self.device)
        sums = gram.new_zeros(len(turn.task.classes), self.width)
        for batch in shard.batches(BATCH):
            x = self.features(batch, message["centre"].to(self.device))
            gram.addmm_(x.T, x)
            sums.index_add_(0, batch.labels, x)
        counts = {"count": shard.count, "agreement": self.agreement(shard, turn.task)}
        sent = self.release({"gram": gram, "sums": sums, **counts}, turn)
        triangle = pack(
            (sent["gram"] + sent["gram"].T) / 2, getattr(torch, self.settings.gram_type)
        )
        return triangle | {"sums": sent["sums"].float(), **{name: sent[name] for name in counts}}

    def agreement(self, shard: Examples, task: Task) -> Tensor:
        """How many images the texts alone get right, beyond chance. Each adds from −1 to 1."""
        classes = tuple(dict.fromkeys(task.classes + task.seen))
        guesses = self.backbone.logits(shard.frozen("image"), self.texts(classes)).argmax(dim=1)
        right = (guesses == shard.labels).sum().double()
        return (len(classes) * right - len(shard)) / max(1, len(classes) - 1)

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        classes = torch.tensor(turn.task.classes)
        server["gram"] = sum(map(unpack, replies.values()), server["gram"])
        server["sums"] = server["sums"].index_add(0, classes, _total(replies, "sums"))
        for name in ("count", "agreement"):
            server[name] = server[name] + _total(replies, name)
        added = len(replies) * self.sigma("gram", turn) ** 2
        server["noise_variance"] = server["noise_variance"] + added

        gram, count = server["gram"], server["count"].clamp_min(1)
        noise = (2 * self.width * server["noise_variance"]).sqrt()  # its largest eigenvalue
        penalty = self.settings.penalty * gram.diagonal().clamp_min(1e-9) / count + 1.5 * noise
        sums = server["sums"][list(turn.task.seen)]
        server["weights"] = torch.linalg.solve(gram + penalty.diag(), sums.T).T.float()
        trust = (server["agreement"] / count).clamp(0, 1) * (1 + FEW * len(sums) / count)
        server["text_weight"] = self.settings.text_weight * trust.float()

    def deploy(self, server: State, turn: Turn) -> Message:
        sent = {name: server[name] for name in ("centre", "weights", "text_weight")}
        return sent | {"classes": torch.tensor(turn.task.seen)}

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        rows = message["classes"].tolist()
        weights = message["weights"][[rows.index(label) for label in classes]].to(self.device)
        centre, text = message["centre"].to(self.device), self.texts(classes)
        prior = float(message["text_weight"]) * text

        def predict(batch: Batch) -> Prediction:
            image = F.normalize(batch.frozen("image"))
            scores = self.features(batch, centre).float() @ weights.T + image @ prior.T
            return Prediction(scores, image, text)

        return predict


def _total(replies: Replies, name: str) -> Tensor:
    return torch.stack([reply[name] for reply in replies.values()]).double().sum(dim=0)


METHOD = FedMoments
