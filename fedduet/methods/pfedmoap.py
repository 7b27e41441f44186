"""pFedMoAP (Luo et al., "Mixture of Experts Made Personalized: Federated Prompt Learning for
Vision-Language Models", ICLR 2025): an averaged text prompt, and a private attention gate over
the client's own prompt and those of its nearest peers.

It follows ljaiverson/pFedMoAP, whose random prompt and gate start far below zero-shot. Departures:
- The original has no tasks, so prompts and gates carry on across them.
- A round is the protocol's one epoch, without crops or flips. There it is five, with both.
- That code runs all clients on one model, so each inherits the momentum and the cosine schedule of
  the client before it, and at first its gate. Here a client has its own gate, a fresh optimiser
  and a constant rate.
- The experts are the uploads of earlier rounds. There they include those of clients that have
  already run in this round, which clients that work at the same time could not have.
- Peers are the nearest by L2 distance, as in its paper. Its code takes them in a fixed order.
- Test images are dealt as `evaluation` says. Its clients are scored on images like their own, which
  is `evaluation: matched`.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedduet.data.stream import Classes
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Method, Prediction, Predictor, Setup, Turn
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
from fedduet.methods._attention import ExpertAttention

ABOUT = About(
    "pFedMoAP",
    features=True,
    personal=True,
    template=False,
    open_vocabulary=True,
    search={"lr": Between(1e-5, 3e-2), "gate_lr": Between(1e-4, 0.1)},
)
STRIDE = 4
"""The gate reads every fourth coordinate of a feature."""


class Settings(TrainSettings):
    optimiser: Optimiser = "sgd"
    lr: PositiveFloat = 0.002
    gate_lr: PositiveFloat = 0.01
    batch_size: PositiveInt = 32
    weight_decay: NonNegativeFloat = 5e-4
    tokens: PositiveInt = 16
    experts: PositiveInt = 9
    """The most prompts of other clients that one client downloads."""
    heads: PositiveInt = 8
    sharpness: PositiveFloat = 10
    local_weight: NonNegativeFloat = 0.5

    paper_optimiser: ClassVar[Mapping[str, Any]] = {
        **TrainSettings.paper_optimiser,
        "gate_lr": TrainSettings.paper_optimiser["lr"],
    }


class PFedMoAP(Method[Settings]):
    """A client keeps its `gate/…`, and the `context` and `expert/…` of its last round."""

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        width = len(range(0, self.backbone.embed_dim, STRIDE))
        self.gate = ExpertAttention(width, settings.heads, settings.sharpness, identity=False)
        self.initial = snapshot(self.gate.to(self.device))

    def start(self) -> State:
        return {
            "global/context": 0.02 * torch.randn(self.settings.tokens, self.backbone.text_width)
        }

    def send(self, server: State, turn: Turn) -> Message:
        peers = within("pool", server)
        if (uploaded := peers.pop(str(turn.client), None)) is None:
            return self.deploy(server, turn)
        nearest = sorted(peers, key=lambda peer: float(torch.dist(peers[peer], uploaded)))
        experts = {peer: peers[peer] for peer in nearest[: self.settings.experts]}
        return {**self.deploy(server, turn), **under("expert", experts)}

    def classifier(self, context: Tensor, experts: Message, classes: Classes) -> Predictor:
        names, scale = self.names(classes), self.backbone.scale

        def encode(prompt: Tensor) -> Tensor:
            return F.normalize(self.backbone.text(prompt.to(self.device), names), dim=-1)

        others = [encode(prompt.detach()) for prompt in experts.values()]
        fixed = None if context.requires_grad else encode(context)

        def predict(batch: Batch) -> Prediction:
            image = F.normalize(batch.frozen("image"), dim=-1)
            text = encode(context) if fixed is None else fixed
            logits = scale * image @ text.T
            if others:
                query = image[:, ::STRIDE]
                mixed = self.gate(query, torch.stack([text, *others])[..., ::STRIDE])
                gated = scale * torch.einsum("bd,bkd->bk", query, mixed)
                logits = gated + self.settings.local_weight * logits
            return Prediction(logits, image, text)

        return predict

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        restore(self.gate, self.initial | within("gate", client))
        context = nn.Parameter(message["context"].to(self.device, copy=True))
        experts = within("expert", message)
        predict = self.classifier(context, experts, turn.task.classes)

        def losses(batch: Batch) -> Losses:
            return {"cross_entropy": F.cross_entropy(predict(batch).logits, batch.labels)}

        groups: list[dict[str, Any]] = [
            {"params": [context]},
            {"params": self.gate.parameters(), "lr": self.settings.gate_lr},
        ]
        fit(groups, losses, shard, turn, self.settings)
        client.clear()
        client.update(under("gate", snapshot(self.gate)), context=keep(context))
        client.update(under("expert", experts))
        return {"global/context": client["context"], "count": shard.count}

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        server.update(average_uploads(replies, "global", by_count=True))
        server.update({f"pool/{c}": reply["global/context"] for c, reply in replies.items()})

    def deploy(self, server: State, turn: Turn) -> Message:
        return within("global", server)

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        """The model as local training left it; the global prompt if there has been none."""
        restore(self.gate, self.initial | within("gate", client))
        context = client.get("context", message["context"])
        return self.classifier(context, within("expert", client), classes)


METHOD = PFedMoAP
