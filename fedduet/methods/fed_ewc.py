"""Fed-EWC: FedAvg with elastic weight consolidation (Kirkpatrick et al., "Overcoming catastrophic
forgetting in neural networks", PNAS 2017). From task 2, L = CE + (λ/2) Σ_i F_i (θ_i − θ*_i)².

Departures: each client estimates F from its own images, once per task, and keeps it private. F is
the capped mean of squared batch gradients. One running mean of F and the latest θ* stand for all
earlier tasks.
"""

import math

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat

from fedduet.federation.examples import Examples
from fedduet.federation.method import Exchange, Turn
from fedduet.federation.settings import About, Between
from fedduet.federation.state import Message, State, keep, restore, to_device, under, within
from fedduet.federation.training import gradients
from fedduet.methods import fedavg
from fedduet.methods._losses import half_squared_distance

ABOUT = About(
    "Fed-EWC",
    open_vocabulary=True,
    search=fedavg.SEARCH | {"strength": Between(10.0, 1e5)},
)


class Settings(fedavg.Settings):
    strength: NonNegativeFloat = 1000
    """λ."""
    fisher_cap: PositiveFloat = 1e-4


class FedEWC(fedavg.FedAvg[Settings]):
    def penalty(
        self, client: State, message: Message, shard: Examples, turn: Turn
    ) -> fedavg.Penalty | None:
        if not client:
            return None
        anchor, fisher = (to_device(within(n, client), self.device) for n in ("anchor", "fisher"))
        return lambda batch, image: {
            "ewc": self.settings.strength * half_squared_distance(self.model, anchor, fisher)
        }

    def closing(self) -> list[Exchange]:
        return [Exchange("consolidate", self.consolidate, self.send)]

    def consolidate(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        """θ* ← θ, and F ← ((t−1)·F + F_new) / t after task t."""
        restore(self.model, within("model", message))
        names, parameters = zip(*self.model.named_parameters(), strict=True)
        squares = [torch.zeros_like(parameter) for parameter in parameters]
        for batch in shard.batches(self.settings.batch_size, turn.rng):
            logits = self.model(batch.pixels, self.candidates(turn.task))
            loss = F.cross_entropy(logits, batch.labels)
            found = gradients(loss, parameters, self.backbone)
            for square, gradient in zip(squares, found, strict=True):
                square.addcmul_(gradient, gradient)

        batches, t = math.ceil(len(shard) / self.settings.batch_size), turn.task.index + 1
        for name, square in zip(names, squares, strict=True):
            new = keep((square / batches).clamp(max=self.settings.fisher_cap))
            client[f"fisher/{name}"] = (new + (t - 1) * client.get(f"fisher/{name}", 0)) / t
        client.update(under("anchor", within("model", message)))
        return {}


METHOD = FedEWC
