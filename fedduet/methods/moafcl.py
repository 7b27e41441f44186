"""MoAFCL (Zhang and Liu, "MoAFCL: Feature-Aware Mixture-of-Adapter for Federated Continual
Learning", ICMR 2025): the server holds K prompt generators ("adapters") and a gate that routes
images to them. In each task a client trains the one that takes most of its images.

It follows bear-zd/MoAFCL. Beside the departures that `_generator.py` lists:
- Adapters are averaged after every round, so a task has ten merges where that code has one.
- K is half the clients, as in the original's experiments.
- The first task clusters the clients' mean features. That code clusters their features end to end,
  which needs shards of one size, and depends on the order of the images.
- An adapter that nobody chose stays as it is. There it is divided by zero.
- The gate learns from at most `gate_examples` features of a client, and not from all of them.
- Test batches are shuffled. The original's hold one task each, which would reveal the task.
"""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedduet.core.errors import UserError
from fedduet.data.stream import Classes
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Exchange, Prediction, Predictor, Setup, Turn
from fedduet.federation.settings import About, BelowOne, Between
from fedduet.federation.state import (
    Message,
    Replies,
    State,
    average,
    keep,
    restore,
    snapshot,
    to_device,
    under,
    within,
)
from fedduet.federation.training import Losses, fit
from fedduet.methods._generator import Generating, Generator, GeneratorSettings

ABOUT = About(
    "MoAFCL",
    features=True,
    batch_dependent=True,
    template=False,
    open_vocabulary=True,
    search={"lr": Between(1e-5, 1e-2), "weight_decay": Between(1e-4, 0.3)},
)
GATE_BATCH = 100


class Settings(GeneratorSettings):
    lr: PositiveFloat = 1e-4
    batch_size: PositiveInt = 100
    weight_decay: NonNegativeFloat = 0.2
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.98)
    eps: PositiveFloat = 1e-6
    adapters: PositiveInt | None = None
    """K. None: half the clients, rounded up."""
    feature: Literal["mean0", "mean5", "mean11"] | None = None
    """The image block whose token mean is read. None: 5 across domains, else 11, as originally."""
    gate_lr: PositiveFloat = 1.5
    gate_epochs: PositiveInt = 500
    gate_examples: PositiveInt = 200
    """The most features that a client uploads in a task."""
    gate_noise: NonNegativeFloat = 0.01


class MoAFCL(Generating[Settings]):
    """The server keeps `adapter/j/…`, `gate/…`, and client c's routing shares as `target/c`."""

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.count = settings.adapters or math.ceil(setup.clients / 2)
        self.feature = settings.feature or ("mean5" if setup.stream == "domain" else "mean11")
        self.generator = Generator(self.backbone, settings, relu=True, softmax=False)
        hidden = self.backbone.embed_dim
        layers = (nn.Linear(self.backbone.image_width, hidden), nn.ReLU(), nn.Dropout(0.2))
        self.gate = nn.Sequential(*layers, nn.Linear(hidden, self.count)).to(self.device).eval()

    def start(self) -> State:
        server, first = under("gate", snapshot(self.gate)), snapshot(self.generator)
        for j in range(self.count):
            server |= under(f"adapter/{j}", first)
        return server

    def route(self, features: Tensor) -> Tensor:
        """One-hot [B, K]."""
        logits = self.gate(features)
        return torch.zeros_like(logits).scatter(1, logits.argmax(dim=1, keepdim=True), 1.0)

    def opening(self) -> list[Exchange]:
        return [Exchange("assign", self.describe, self.send_gate, self.assign)]

    def send_gate(self, server: State, turn: Turn) -> Message:
        return under("gate", within("gate", server)) if turn.task.index else {}

    @torch.no_grad()
    def describe(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        features = shard.frozen(self.feature)
        if not message:
            return {"mean": keep(features.mean(dim=0))}
        restore(self.gate, within("gate", message))
        return {"shares": keep(self.route(features).mean(dim=0))}

    def assign(self, server: State, replies: Replies, turn: Turn) -> None:
        if turn.task.index:
            targets = torch.stack([reply["shares"] for reply in replies.values()])
        else:
            from sklearn.cluster import KMeans  # slow to import

            means = torch.stack([reply["mean"] for reply in replies.values()])
            clusters = min(self.count, len(means.unique(dim=0)))
            kmeans = KMeans(clusters, n_init=10, random_state=int(turn.rng.integers(2**32)))
            targets = torch.eye(self.count)[kmeans.fit_predict(means.numpy()).tolist()]
        server.update({f"target/{c}": target for c, target in zip(replies, targets, strict=True)})
        turn.notes["adapters_in_use"] = len(targets.argmax(dim=1).unique())

    def adapter_of(self, server: State, client: int) -> str:
        return f"adapter/{int(server[f'target/{client}'].argmax())}"

    def send(self, server: State, turn: Turn) -> Message:
        return within(self.adapter_of(server, turn.client), server)

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        restore(self.generator, message)
        if (turn.task.index, turn.round) == (0, 0):  # each client begins with an adapter of its own
            # It is drawn on the host, since a GPU would give the same seed other numbers.
            self.generator.cpu()
            self.generator.body.reset_parameters()
            self.generator.head.reset_parameters()
            self.generator.to(self.device)

        def losses(batch: Batch) -> Losses:
            contexts = self.generator(batch.frozen(self.feature), training=True)
            return self.cross_entropy(batch, contexts, turn.task.classes)

        fit(self.generator.parameters(), losses, shard, turn, self.settings)
        return snapshot(self.generator)

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        chosen = {client: self.adapter_of(server, client) for client in replies}
        for adapter in dict.fromkeys(chosen.values()):
            assigned = [reply for client, reply in replies.items() if chosen[client] == adapter]
            server.update(under(adapter, average(assigned)))

    def closing(self) -> list[Exchange]:
        return [Exchange("gate", self.sample, merge=self.train_gate)]

    def sample(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        batch = next(shard.batches(self.settings.gate_examples, turn.rng))
        return {"features": keep(batch.frozen(self.feature))}

    def train_gate(self, server: State, replies: Replies, turn: Turn) -> None:
        """Teach the gate to send each uploaded feature where its client's images went."""
        settings, samples = self.settings, {c: reply["features"] for c, reply in replies.items()}
        features = torch.cat(list(samples.values())).to(self.device)
        targets = torch.cat([server[f"target/{c}"].expand(len(x), -1) for c, x in samples.items()])
        targets = targets.to(self.device)
        restore(self.gate, within("gate", server))
        optimiser = torch.optim.SGD(self.gate.train().parameters(), settings.gate_lr)
        for _ in range(settings.gate_epochs):
            for rows in torch.randperm(len(features), device=self.device).split(GATE_BATCH):
                x = features[rows]
                laplace = ((1 - torch.rand_like(x)) / (1 - torch.rand_like(x))).log()
                logits = self.gate(x + settings.gate_noise * laplace)
                loss = F.binary_cross_entropy_with_logits(logits, targets[rows])
                loss.backward()
                optimiser.step()
                optimiser.zero_grad()
        turn.notes["gate"] = loss.item()
        if not math.isfinite(turn.notes["gate"]):
            raise UserError("MoAFCL's gate diverged. Lower its gate_lr under `settings`.")
        server.update(under("gate", snapshot(self.gate.eval())))

    def deploy(self, server: State, turn: Turn) -> Message:
        return {name: value for name, value in server.items() if not name.startswith("target/")}

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        restore(self.gate, within("gate", message))
        adapters = [
            to_device(within(f"adapter/{j}", message), self.device) for j in range(self.count)
        ]

        def predict(batch: Batch) -> Prediction:
            features = batch.frozen(self.feature)
            every = torch.stack([self.generator.using(adapter, features) for adapter in adapters])
            contexts = torch.einsum("bj,jbtw->btw", self.route(features), every)
            return self.classify(batch, contexts, classes)

        return predict


METHOD = MoAFCL
