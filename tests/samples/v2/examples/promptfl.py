"""PromptFL (Guo et al., "PromptFL: Let Federated Participants Cooperatively Learn Prompts Instead
of Models", 2023): clients tune one text context for all classes, and the server averages it.

Departure: the original has no tasks, so the context carries on unchanged across them.
"""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from fedduet.data.stream import Classes
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Method, Predictor, Turn
from fedduet.federation.settings import About, Between, Optimiser, TrainSettings
from fedduet.federation.state import Message, Replies, State, average_uploads, keep
from fedduet.federation.training import Losses, fit

ABOUT = About("PromptFL", features=True, open_vocabulary=True, search={"lr": Between(1e-4, 1e-1)})


class Settings(TrainSettings):
    context_length: PositiveInt = 16
    optimiser: Optimiser = "sgd"
    lr: PositiveFloat = 2e-3
    weight_decay: NonNegativeFloat = 5e-4
    batch_size: PositiveInt = 32


class PromptFL(Method[Settings]):
    def start(self) -> State:
        shape = (self.settings.context_length, self.backbone.text_width)
        return {"prompt/context": 0.02 * torch.randn(shape)}

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        context = message["prompt/context"].to(self.device, copy=True).requires_grad_()

        def losses(batch: Batch) -> Losses:
            text = self.backbone.text(context, self.names(turn.task.classes))
            logits = self.backbone.logits(batch.frozen("image"), text)
            return {"cross_entropy": F.cross_entropy(logits, batch.labels)}

        fit([context], losses, shard, turn, self.settings)
        return {"prompt/context": keep(context), "count": shard.count}

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        server.update(average_uploads(replies, "prompt", by_count=True))

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        text = self.backbone.text(message["prompt/context"].to(self.device), self.names(classes))
        return lambda batch: self.compare(batch.frozen("image"), text)


METHOD = PromptFL
