"""Federated LoRA: clients train low-rank updates (Hu et al., 2022) on both towers, and the server
averages each factor, as FedIT does (Zhang et al., 2024). The updates carry on across tasks.
"""

import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from fedduet import (
    About,
    Batch,
    Between,
    Classes,
    Examples,
    Losses,
    Message,
    Method,
    Predictor,
    Replies,
    Setup,
    State,
    TrainSettings,
    Tuning,
    Turn,
    average,
    fit,
    restore,
    snapshot,
)

ABOUT = About("LoRA", open_vocabulary=True, search={"lr": Between(1e-4, 3e-2), "rank": [2, 4, 8]})


class Settings(TrainSettings):
    rank: PositiveInt = 4
    projections: tuple[str, ...] = ("query", "value")
    lr: PositiveFloat = 2e-4


class LoRA(Method[Settings]):
    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.image = Tuning(self.backbone, "image", settings.projections, settings.rank)
        self.text = Tuning(self.backbone, "text", settings.projections, settings.rank)
        self.both = nn.ModuleDict({"image": self.image, "text": self.text})

    def start(self) -> State:
        return snapshot(self.both)

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        restore(self.both, message)

        def losses(batch: Batch) -> Losses:
            image = self.backbone.image(batch.pixels, self.image.attached)
            text = self.template(turn.task.classes, attached=self.text.attached)
            return {"loss": F.cross_entropy(self.backbone.logits(image, text), batch.labels)}

        fit(self.both.parameters(), losses, shard, turn, self.settings)
        return snapshot(self.both) | {"count": shard.count}

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        factors = [{name: reply[name] for name in server} for reply in replies.values()]
        server.update(average(factors, (float(reply["count"]) for reply in replies.values())))

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        restore(self.both, message)
        text, attached = self.template(classes, attached=self.text.attached), self.image.attached
        return lambda batch: self.compare(self.backbone.image(batch.pixels, attached), text)


METHOD = LoRA
