"""The prompt generator of MoAFCL's protocol, on which FedWeIT and FedKNOW run too.

All three depart from MoAFCL's code in these ways:
- The cross-entropy covers the task's classes. There it covers all of the dataset's, which across
  domains are the same, but in a stream of classes would reveal those of later tasks.
- A batch's prompt comes from its own images. There the loader is shuffled a second time, so that
  it comes from other images.
- A task has the protocol's rounds, of one epoch each. There it is one round of five or ten epochs.
"""

from typing import TypeVar

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.func import functional_call

from fedduet.backbone.clip import Backbone
from fedduet.data.stream import Classes
from fedduet.federation.examples import Batch
from fedduet.federation.method import Method, Prediction
from fedduet.federation.settings import BelowOne, TrainSettings
from fedduet.federation.state import Message
from fedduet.federation.training import Losses


class GeneratorSettings(TrainSettings):
    tokens: PositiveInt = 8
    hidden: PositiveInt | None = None
    """None: four thirds of the image tower's width, so 1024 on ViT-B."""
    dropout: BelowOne = 0.1


S = TypeVar("S", bound=GeneratorSettings)


class Generator(nn.Module):
    """From an image block's token mean [B, W] to text contexts [B, tokens, text width]."""

    def __init__(
        self, backbone: Backbone, settings: GeneratorSettings, *, relu: bool, softmax: bool
    ) -> None:
        super().__init__()
        hidden = settings.hidden or 4 * backbone.image_width // 3
        self.body = nn.Linear(backbone.image_width, hidden)
        self.head = nn.Linear(hidden, settings.tokens * backbone.text_width)
        self.settings, self.relu, self.softmax = settings, relu, softmax
        self.to(backbone.device)

    def forward(self, means: Tensor, *, training: bool) -> Tensor:
        x = F.dropout(self.body(means), self.settings.dropout, training)
        x = self.head(x.relu() if self.relu else x)
        return (x.softmax(dim=-1) if self.softmax else x).unflatten(-1, (self.settings.tokens, -1))

    def using(self, weights: Message, means: Tensor, *, training: bool = False) -> Tensor:
        """The contexts under other `weights` than its own."""
        return functional_call(self, dict(weights), means, {"training": training}, strict=True)


class Generating(Method[S]):
    """A whole batch shares one prompt, the mean of its images' contexts."""

    def classify(self, batch: Batch, contexts: Tensor, classes: Classes) -> Prediction:
        text = self.backbone.text(contexts.mean(dim=0), self.names(classes))
        return self.compare(batch.frozen("image"), text)

    def cross_entropy(self, batch: Batch, contexts: Tensor, classes: Classes) -> Losses:
        logits = self.classify(batch, contexts, classes).logits
        return {"cross_entropy": F.cross_entropy(logits, batch.labels)}
