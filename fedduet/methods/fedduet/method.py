"""Fed-Duet's protocol (Algorithms 1 and 2): what travels, and what the server does with it."""

import torch
from torch import Tensor

from fedduet.federation.examples import Examples
from fedduet.federation.method import Exchange, Setup, Turn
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
from fedduet.federation.summaries import summarise
from fedduet.methods.fedduet.client import DuetClient
from fedduet.methods.fedduet.orchestrator import Orchestrator
from fedduet.methods.fedduet.settings import Settings


class FedDuet(DuetClient[Settings]):
    orchestrator_class = Orchestrator

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.orchestrator = (
            self.orchestrator_class(settings, setup) if self.model.semantic else None
        )
        kinds = {"shared", "router"} if settings.share_routers else {"shared"}
        self.shared = {name for name in self.initial if kinds & set(name.split("."))}

    def start(self) -> State:
        server = under("model", {n: v for n, v in self.initial.items() if n in self.shared})
        if self.orchestrator:
            self.orchestrator.renew(server)
        return server

    def opening(self) -> list[Exchange]:
        renew = Exchange("renew", lambda *_: {}, merge=self.renew)
        return [renew] if self.settings.renew_pool else []

    def renew(self, server: State, replies: Replies, turn: Turn) -> None:
        if self.orchestrator:
            self.orchestrator.renew(server)

    def send(self, server: State, turn: Turn) -> Message:
        message = under("model", within("model", server))
        if self.orchestrator:
            # A client is scored with the prompts that it last trained with.
            if turn.round < self.rounds or f"chosen/{turn.client}" not in server:
                self.orchestrator.choose(server, turn.client)
            message["prompts"] = server["pool"][server[f"chosen/{turn.client}"]]
        return message

    def load(self, client: State, message: Message) -> Tensor | None:
        private = within("model", client) if self.settings.keep_private else {}
        restore(self.model, self.initial | private | within("model", message))
        return message.get("prompts")

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        loss, summary = self.work(client, self.load(client, message), shard, turn)
        weights = snapshot(self.model)
        client.update(under("model", {n: v for n, v in weights.items() if n not in self.shared}))

        reply: State = {}
        parametric, _ = self.settings.stage(turn.round)
        if parametric:
            reply = under("model", {n: v for n, v in weights.items() if n in self.shared})
            reply["count"] = shard.count
        if summary is not None:
            reply |= {"summary": summary, "loss": torch.tensor(loss)}
        return reply

    def work(
        self, client: State, prompts: Tensor | None, shard: Examples, turn: Turn
    ) -> tuple[float, Tensor | None]:
        """L_final, and the summary of the trained model."""
        return self.learn(client, prompts, shard, turn), self.summary(shard, turn)

    @torch.no_grad()
    def summary(self, shard: Examples, turn: Turn) -> Tensor | None:
        if not self.orchestrator:
            return None
        batch = next(shard.batches(self.settings.batch_size, turn.rng))
        return summarise(self.model.image(batch.pixels).features, self.settings.summary_noise)

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        parametric, _ = self.settings.stage(turn.round)
        if parametric:
            self.average(server, replies, turn)
        if self.orchestrator and self.settings.dispatch == "gate":
            turn.notes["gate"] = self.orchestrator.learn(server, replies)

    def average(self, server: State, replies: Replies, turn: Turn) -> None:
        if trained := {client: reply for client, reply in replies.items() if reply}:
            server.update(average_uploads(trained, "model", by_count=True))

    def closing(self) -> list[Exchange]:
        pooling = Exchange("semantic", self.upload_semantic, merge=self.average)
        return super().closing() + ([] if self.settings.keep_private else [pooling])

    def upload_semantic(
        self, client: State, message: Message, shard: Examples, turn: Turn
    ) -> Message:
        """Without private state: hand over this task's prompt and fusion, and keep nothing."""
        private = {name: client.pop(name) for name in list(client) if name.startswith("model/")}
        semantic = {name: v for name, v in private.items() if name.startswith("model/semantic.")}
        return {**semantic, "count": shard.count} if semantic else {}
