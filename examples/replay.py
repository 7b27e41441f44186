"""Federated replay: clients train one linear adapter on CLIP's frozen image features, and the
server averages it. Each client keeps a few of its features of every class, which never leave it,
and trains on them again in later tasks.
"""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from fedduet import (
    About,
    Batch,
    Between,
    Classes,
    Examples,
    Exchange,
    Losses,
    Message,
    Method,
    Predictor,
    Replies,
    Setup,
    State,
    TrainSettings,
    Turn,
    average_uploads,
    fit,
    keep,
    restore,
    snapshot,
    under,
    within,
)

ABOUT = About("Replay", features=True, search={"lr": Between(1e-4, 3e-2)})


class Settings(TrainSettings):
    lr: PositiveFloat = 1e-3
    exemplars: NonNegativeInt = 5
    """The most that a client keeps of one class."""


class Replay(Method[Settings]):
    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        width = self.backbone.embed_dim
        self.adapter = nn.Linear(width, width, bias=False, device=self.device)
        nn.init.zeros_(self.adapter.weight)  # so that training starts from zero-shot CLIP

    def adapted(self, features: Tensor) -> Tensor:
        return features + self.adapter(features)

    def start(self) -> State:
        return under("adapter", snapshot(self.adapter))

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        restore(self.adapter, within("adapter", message))
        # A shard's labels are positions in the task's classes, so those come first.
        classes = tuple(dict.fromkeys(turn.task.classes + turn.task.earlier))
        text = self.template(classes)
        memory = self.recall(client, classes) if client else None

        def losses(batch: Batch) -> Losses:
            logits = self.backbone.logits(self.adapted(batch.frozen("image")), text)
            terms = {"new": F.cross_entropy(logits, batch.labels)}
            if memory:
                features, labels = memory
                drawn = torch.randint(len(labels), (len(batch),), device=self.device)
                logits = self.backbone.logits(self.adapted(features[drawn]), text)
                terms["replayed"] = F.cross_entropy(logits, labels[drawn])
            return terms

        fit(self.adapter.parameters(), losses, shard, turn, self.settings)
        return under("adapter", snapshot(self.adapter)) | {"count": shard.count}

    def recall(self, client: State, classes: Classes) -> tuple[Tensor, Tensor]:
        """All of a client's exemplars, and the position of each one's class in `classes`."""
        memory = within("memory", client)
        labels = [classes.index(int(name)) for name, kept in memory.items() for _ in kept]
        features = torch.cat(list(memory.values()))
        return features.to(self.device), torch.tensor(labels, device=self.device)

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        server.update(average_uploads(replies, "adapter", by_count=True))

    def closing(self) -> list[Exchange]:
        return [Exchange("remember", self.remember)]

    def remember(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        """After a task, keep random exemplars of each class that the memory lacks."""
        for position, label in enumerate(turn.task.classes):
            features = shard.frozen("image")[shard.labels == position]
            chosen = turn.rng.permutation(len(features))[: self.settings.exemplars]
            if len(chosen) and f"memory/{label}" not in client:
                client[f"memory/{label}"] = keep(features[chosen.tolist()])
        return {}

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        restore(self.adapter, within("adapter", message))
        text = self.template(classes)
        return lambda batch: self.compare(self.adapted(batch.frozen("image")), text)


METHOD = Replay
