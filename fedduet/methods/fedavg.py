"""FedAvg (McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized
Data", AISTATS 2017) on all of CLIP: clients tune both towers, and the server averages by count.

Departures: AdamW with warm-up, cosine decay and clipping in place of SGD, and CLIP's text
classifier in place of a linear head, both as in the Fed-Duet authors' code.
"""

from collections.abc import Callable
from typing import TypeVar

import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from fedduet.backbone.clip import Backbone, Names
from fedduet.data.stream import Classes
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Method, Predictor, Setup, Turn
from fedduet.federation.settings import About, Optimiser, TrainSettings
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

ABOUT = About("FedAvg")
WORDS = "a bad photo of a"


class Settings(TrainSettings):
    optimiser: Optimiser = "adamw"
    weight_decay: NonNegativeFloat = 0.01
    warmup_steps: NonNegativeInt | None = 30
    clip_norm: PositiveFloat | None = 1


S = TypeVar("S", bound=Settings)
Penalty = Callable[[Batch, Tensor], Losses]
"""Extra loss terms, from a batch and its image features."""


class Towers(nn.Module):
    """The backbone itself, unfrozen: its parameters are θ."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone, self.clip = backbone, backbone.model.requires_grad_(True)

    def forward(self, pixels: Tensor, names: Names) -> Tensor:
        text = self.backbone.text(self.backbone.words(WORDS), names)
        return self.backbone.logits(self.backbone.image(pixels), text)


class FedAvg(Method[S]):
    def __init__(self, settings: S, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.model = Towers(self.backbone)

    def start(self) -> State:
        return under("model", snapshot(self.model))

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        restore(self.model, within("model", message))
        penalty = self.penalty(client, message, shard, turn)

        def losses(batch: Batch) -> Losses:
            image = self.backbone.image(batch.pixels)
            logits = self.backbone.logits(image, self.template(turn.task.classes, WORDS))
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
        server.update(average_uploads(replies, "model", by_count=True))

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        restore(self.model, within("model", message))
        text = self.template(classes, WORDS)
        return lambda batch: self.compare(self.backbone.image(batch.pixels), text)


METHOD = FedAvg
