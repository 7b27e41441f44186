"""Fed-Duet as its authors' released code computes it, wherever no other setting reaches.

benchmarks/authors.py holds this module to a checkout of that code. docs/fedduet.md lists the
differences from the paper.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from fedduet.backbone.blocks import Attached
from fedduet.backbone.clip import Backbone
from fedduet.data.stream import Classes
from fedduet.federation.examples import Examples
from fedduet.federation.method import Predictor, Turn
from fedduet.federation.state import Message, Replies, State, under, within
from fedduet.federation.training import fit
from fedduet.methods._attention import ExpertAttention
from fedduet.methods.fedduet.adapters import Router, Routing
from fedduet.methods.fedduet.method import FedDuet
from fedduet.methods.fedduet.model import DuetModel
from fedduet.methods.fedduet.orchestrator import Orchestrator
from fedduet.methods.fedduet.settings import ClientSettings
from fedduet.methods.fedduet.sparse_adamw import SparseAdamW

STRIDE = 4
"""Fusion reads every fourth coordinate of a feature."""


class RawRouter(Router):
    """It starts at zero, and its input is neither normalised nor detached."""

    def __init__(self, width: int, experts: int, top_k: int) -> None:
        super().__init__(width, experts, top_k)
        nn.init.zeros_(self.weight)

    def read(self, token: Tensor) -> Tensor:
        return token.float()


class ReleasedModel(DuetModel):
    router = RawRouter

    def __init__(self, backbone: Backbone, settings: ClientSettings) -> None:
        super().__init__(backbone, settings)
        if self.semantic:
            sizes = math.ceil(backbone.embed_dim / STRIDE), settings.heads, settings.sharpness
            self.semantic.fusion = ExpertAttention(*sizes, identity=False)

    def logits(self, image: Tensor, text: Tensor, dispatched: Tensor | None) -> Tensor:
        """The local text is among the keys, and the result is not normalised."""
        local = self.backbone.scale * image @ text.T
        if dispatched is None or self.semantic is None:
            return local
        query, keys = image[:, ::STRIDE], torch.cat([text[None], dispatched])[..., ::STRIDE]
        shared = torch.einsum("bd,bkd->bk", query, self.semantic.fusion(query, keys))
        return self.local_weight * local + (1 - self.local_weight) * self.backbone.scale * shared

    def _attached(self, tower: str, routings: list[Routing]) -> Attached:
        """A text is routed by its first token, which is the same for every class."""
        attached = super()._attached(tower, routings)
        if tower == "image" or not (beside := attached.beside):
            return attached
        return replace(attached, beside=lambda i, h, _: beside(i, h, h[:, 0]), all_tokens=True)


class ReleasedOrchestrator(Orchestrator):
    dropout_in_dispatch = True

    def loss(self, logits: Tensor, dispatched: Tensor, client_losses: Tensor) -> Tensor:
        return super().loss(logits, dispatched, client_losses) / len(logits)


def late_schedule(step: int, steps: int, warmup_steps: int | None) -> float:
    """The rate is set after each step. So the first has the full rate, and then warm-up begins."""
    if step == 0 or warmup_steps is None:
        return 1.0
    if step <= warmup_steps:
        return step / warmup_steps
    return (1 + math.cos(math.pi * (step - 1 - warmup_steps) / (steps - warmup_steps))) / 2


class Released(FedDuet):
    model_class, orchestrator_class = ReleasedModel, ReleasedOrchestrator

    def renew(self, server: State, replies: Replies, turn: Turn) -> None:
        """A random pool is scattered around the global prompt."""
        super().renew(server, replies, turn)
        if self.orchestrator and self.settings.pool_start == "normal":
            context = (self.initial | within("model", server))["semantic.context"]
            pool = context.expand(self.settings.pool_size, -1, -1)
            server["pool"] = pool + 0.02 * torch.randn_like(pool)

    def work(
        self, client: State, prompts: Tensor | None, shard: Examples, turn: Turn
    ) -> tuple[float, Tensor | None]:
        """Dropout and the routers' noise are on throughout, and the summary comes first."""
        model, settings = self.model.train(), self.settings
        objective, policies = self.objective(client, prompts, turn)
        summary, groups = self.summary(shard, turn), self.unfreeze(turn)
        size = min(settings.batch_size, len(shard))  # an incomplete last batch is dropped
        steps = settings.epochs * (len(shard) // size)
        sparse = settings.stage(turn.round)[0] and settings.optimiser == "adamw"
        loss = fit(
            SparseAdamW(groups, model.towers.values(), settings) if sparse else groups,
            lambda batch: objective(batch, model.image(batch.pixels)),
            shard,
            turn,
            settings,
            smallest_batch=size,
            rate=partial(late_schedule, steps=steps, warmup_steps=settings.warmup_steps),
        )
        self.note_policy(client, policies)
        return loss, summary

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        """Within a task, a client is scored with what it has just trained. After it, with the
        average, since it has then handed that over."""
        trained = under("model", within("model", client))
        return super().predictor(client, {**message, **trained}, classes)
