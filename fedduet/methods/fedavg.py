"""FedAvg (McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized
Data", AISTATS 2017) on all of CLIP: clients tune both towers, and the server averages by count.

It follows the first commit of the Fed-Duet authors' code (inayarhmns/Fed-Duet): AdamW with warm-up,
cosine decay and clipping in place of SGD, and CLIP's text classifier in place of a linear head.
Departures from that code:
- The server averages. There every upload is a reference to one shared model, so the "average" is
  the last client's weights. The `released` variant does the same.
- The warm-up takes a quarter of a round at most, and begins with the first step. There the first
  step has the full rate. An incomplete batch is used, where that code drops it.

With `head: linear`, a linear head takes the text classifier's place. No row of a table has one,
because OpenAI's tower collapses under it: see docs/methods.md.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Literal, TypeVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from fedduet.backbone.clip import Backbone
from fedduet.data.stream import Classes, Task
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Method, Prediction, Predictor, Setup, Turn
from fedduet.federation.settings import About, AsBefore, Between, Optimiser, TrainSettings
from fedduet.federation.state import (
    Message,
    Replies,
    State,
    average_uploads,
    restore,
    snapshot,
    under,
    within,
)
from fedduet.federation.training import Losses, fit

SEARCH = {"lr": Between(1e-6, 1e-3), "weight_decay": Between(1e-3, 0.3)}
ABOUT = About(
    "FedAvg",
    variants={"released": {"keeps_last": True}},
    variant_labels={"released": "released code"},
    open_vocabulary=True,
    search=SEARCH,
)
WORDS = "a bad photo of a"


class Settings(TrainSettings):
    optimiser: Optimiser = "adamw"
    weight_decay: NonNegativeFloat = 0.01
    warmup_steps: NonNegativeInt | None = 30
    clip_norm: PositiveFloat | None = 1
    head: Annotated[Literal["text", "linear"], AsBefore("text")] = "text"
    loss_on: Annotated[Literal["seen", "new"], AsBefore("seen")] = "seen"
    """The classes in a linear head's cross-entropy. The text head's are always the task's."""
    keeps_last: Annotated[bool, AsBefore(False)] = False
    """The server keeps the last client's weights, in place of the average."""

    def has_head(self) -> bool:
        return self.head == "linear"


S = TypeVar("S", bound=Settings)
Penalty = Callable[[Batch, Tensor], Losses]
"""Extra loss terms, from a batch and its image features."""


class Towers(nn.Module):
    """The backbone itself, unfrozen: its parameters are θ. `texts` encodes the class names."""

    def __init__(self, backbone: Backbone, texts: Callable[[Classes], Tensor]) -> None:
        super().__init__()
        self.backbone, self.texts = backbone, texts
        self.clip = backbone.model.requires_grad_(True)

    def classify(self, image: Tensor, classes: Classes) -> Prediction:
        text = self.texts(classes)
        return Prediction(self.backbone.logits(image, text), image, text)

    def forward(self, pixels: Tensor, classes: Classes) -> Tensor:
        return self.classify(self.backbone.image(pixels), classes).logits


class LinearHead(nn.Module):
    """The unfrozen image tower under a linear layer. A class's row is zero until it arrives."""

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__()
        self.backbone, self.visual = backbone, backbone.model.visual.requires_grad_(True)
        self.weight = nn.Parameter(torch.zeros(classes, backbone.embed_dim, device=backbone.device))
        self.bias = nn.Parameter(torch.zeros(classes, device=backbone.device))
        self._rows = cache(lambda labels: torch.tensor(labels, device=backbone.device))

    def classify(self, image: Tensor, classes: Classes) -> Prediction:
        weight, bias = self.weight[self._rows(classes)], self.bias[self._rows(classes)]
        return Prediction(F.linear(image, weight, bias), image, weight)

    def forward(self, pixels: Tensor, classes: Classes) -> Tensor:
        return self.classify(self.backbone.image(pixels), classes).logits


class FedAvg(Method[S]):
    def __init__(self, settings: S, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.model: Towers | LinearHead
        if settings.head == "linear":
            self.model = LinearHead(self.backbone, len(setup.classes))
        else:
            self.model = Towers(self.backbone, partial(self.template, words=WORDS))

    def candidates(self, task: Task) -> Classes:
        """The classes in the cross-entropy, with the task's own first."""
        grows = self.settings.head == "linear" and self.settings.loss_on == "seen"
        if grows and task.stream == "class":
            return tuple(dict.fromkeys(task.classes + task.earlier))
        return task.classes

    def start(self) -> State:
        return under("model", snapshot(self.model))

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        restore(self.model, within("model", message))
        penalty, classes = self.penalty(client, message, shard, turn), self.candidates(turn.task)

        def losses(batch: Batch) -> Losses:
            image = self.backbone.image(batch.pixels)
            logits = self.model.classify(image, classes).logits
            extra = penalty(batch, image) if penalty else {}
            return {"cross_entropy": F.cross_entropy(logits, batch.labels), **extra}

        fit(self.model.parameters(), losses, shard, turn, self.settings)
        return {**under("model", snapshot(self.model)), "count": shard.count}

    def penalty(
        self, client: State, message: Message, shard: Examples, turn: Turn
    ) -> Penalty | None:
        """What a subclass adds to this round's cross-entropy."""
        return None

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        if self.settings.keeps_last:
            replies = {max(replies): replies[max(replies)]}
        server.update(average_uploads(replies, "model", by_count=True))

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        restore(self.model, within("model", message))
        if isinstance(self.model, LinearHead):
            return lambda batch: self.model.classify(self.backbone.image(batch.pixels), classes)
        text = self.template(classes, WORDS)
        return lambda batch: self.compare(self.backbone.image(batch.pixels), text)


METHOD = FedAvg
