"""FedCLIP (Lu et al., "FedCLIP: Fast Generalization and Personalization for CLIP in Federated
Learning", 2023): one small adapter reweights the frozen image feature, and the server averages it.

It follows microsoft/PersonalizedFL. Departures:
- The original has no tasks, so the adapter carries on unchanged across them.
- Its prompt has no full stop and keeps the underscores of class names, which costs untouched CLIP
  about four points on CIFAR-100. Here that prompt is used under `protocol: authors` alone.
- MoAFCL's copy of FedCLIP has a hidden width of 1,024. Here it is the feature's, as originally.
"""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedduet.data.stream import Classes
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Method, Predictor, Setup, Turn
from fedduet.federation.settings import About, BelowOne, Between, TrainSettings
from fedduet.federation.state import Message, Replies, State, average, restore, snapshot
from fedduet.federation.training import Losses, fit

ABOUT = About(
    "FedCLIP",
    features=True,
    open_vocabulary=True,
    authors_template="a picture of a {}",
    search={"lr": Between(1e-5, 3e-2), "weight_decay": Between(1e-4, 0.3)},
)
WORDS = "a picture of a"


class Settings(TrainSettings):
    lr: PositiveFloat = 5e-5
    batch_size: PositiveInt = 32
    weight_decay: NonNegativeFloat = 0.2
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.98)
    eps: PositiveFloat = 1e-6


def contrastive(scores: Tensor) -> Tensor:
    """CLIP's loss on [B, B] scores. Images with equal labels stay each other's negatives."""
    diagonal = torch.arange(len(scores), device=scores.device)
    return (F.cross_entropy(scores, diagonal) + F.cross_entropy(scores.T, diagonal)) / 2


class FedCLIP(Method[Settings]):
    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        width = self.backbone.embed_dim
        layers = (nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Softmax(dim=-1))
        self.attention = nn.Sequential(*layers).to(self.device)

    def image(self, batch: Batch) -> Tensor:
        features = batch.frozen("image")
        return self.attention(features) * features

    def start(self) -> State:
        return snapshot(self.attention)

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        restore(self.attention, message)
        text = self.template(turn.task.classes, WORDS)

        def losses(batch: Batch) -> Losses:
            scores = self.backbone.logits(self.image(batch), text[batch.labels])
            return {"contrastive": contrastive(scores)}

        fit(self.attention.parameters(), losses, shard, turn, self.settings, smallest_batch=2)
        return snapshot(self.attention)

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        server.update(average(list(replies.values())))

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        restore(self.attention, message)
        text = self.template(classes, WORDS)
        return lambda batch: self.compare(self.image(batch), text)


METHOD = FedCLIP
