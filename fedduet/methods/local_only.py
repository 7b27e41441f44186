"""Local only: Fed-Duet's client with no communication, which shows what federation adds.

Each client keeps its own "shared" adapters and routers. The pool follows from the public backbone,
so a client needs no server for it: it keeps one random choice of prompts for the whole run.
"""

import torch
from torch import Tensor

from fedduet.federation.examples import Examples
from fedduet.federation.method import Setup, Turn
from fedduet.federation.settings import About
from fedduet.federation.state import Message, Replies, State, restore, snapshot, under, within
from fedduet.methods.fedduet.client import DuetClient
from fedduet.methods.fedduet.orchestrator import make_pool
from fedduet.methods.fedduet.settings import SEARCH, ClientSettings

ABOUT = About(
    "Local only", personal=True, reference=True, template=False, open_vocabulary=True, search=SEARCH
)


class Settings(ClientSettings):
    pass


class LocalOnly(DuetClient[Settings]):
    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.pool = make_pool(settings, setup) if self.model.semantic else None

    def load(self, client: State, message: Message) -> Tensor | None:
        restore(self.model, self.initial | within("model", client))
        return client.get("prompts")

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        if self.pool is not None and "prompts" not in client:
            client["prompts"] = self.pool[
                torch.randperm(len(self.pool))[: self.settings.dispatched]
            ]
        self.learn(client, self.load(client, message), shard, turn)
        client.update(under("model", snapshot(self.model)))
        return {}

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        """Nothing arrives."""


METHOD = LocalOnly
