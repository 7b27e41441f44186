"""The tiny world, with ways to take a method through single steps."""

import numpy as np
import torch

from fedduet.check import world
from fedduet.check.world import TASKS
from fedduet.data import partition
from fedduet.federation.examples import Batch
from fedduet.federation.method import Turn
from fedduet.federation.state import Message, State


class Trial(world.Trial):
    def turn(self, task: int = 0, round_: int = 0, client: int = 0) -> Turn:
        return Turn(self.tasks[task], round_, client, np.random.default_rng(0))

    def batch(self, task: int = 0, client: int = 0) -> Batch:
        return next(self.shards(TASKS[task])[client].batches(100))

    def train(
        self, task: int = 0, round_: int = 0, client: int = 0, message: Message | None = None
    ) -> Message:
        """One client's round, outside the loop. Returns its upload."""
        turn = self.turn(task, round_, client)
        torch.manual_seed(0)
        message = self.method.send(self.server, turn) if message is None else message
        return self.method.train(
            self.clients[client], message, self.shards(turn.task)[client], turn
        )

    def deployed(self, client: int = 0) -> State:
        turn = self.turn(self.learned - 1, self.method.rounds, client)
        return dict(self.method.deploy(self.server, turn))


class World(world.World):
    def trial(self, method, sizes=(12, 12, 12), seed=0, kind=None, device="cpu", **settings):
        return Trial(self, method, sizes, seed, kind, device, settings)


def distance(a: Message, b: Message) -> float:
    return sum(float((a[name] - b[name]).square().sum()) for name in b) ** 0.5


def shaken(state: Message, size: float = 0.05) -> State:
    generator = torch.Generator().manual_seed(1)
    return {n: v + size * torch.randn(v.shape, generator=generator) for n, v in state.items()}


def read_owners(path):
    return partition.FORMAT.read_arrays(path)["owners"]
