"""FedWeIT (Yoon et al., "Federated Continual Learning with Weighted Inter-client Transfer", ICML
2021) on the prompt generator. Each layer's weight is W = diag(σ(m))·B + A + Σ_j α_j K_j: a shared
base under a private mask, a private adaptive part, and all clients' such parts of the last task.

It follows MoAFCL's code (bear-zd/MoAFCL), as the Fed-Duet paper says that its row does. So a client
carries one m and one A through all tasks, where the first FedWeIT picks them by a task id. Beside
the departures that `_generator.py` lists:
- Every client's knowledge is passed on. There a slip keeps the last client's alone.
- Every client is scored with its own model. There client 0 stands for all.
"""

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedduet.data.stream import Classes
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Exchange, Predictor, Setup, Turn
from fedduet.federation.settings import About, Between
from fedduet.federation.state import (
    Message,
    Replies,
    State,
    average_uploads,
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
    "FedWeIT",
    features=True,
    personal=True,
    batch_dependent=True,
    template=False,
    open_vocabulary=True,
    search={"lr": Between(1e-5, 1e-2), "drift": Between(0.01, 100.0), "softmax": [True, False]},
)
LAYERS = ("body", "head")


class Settings(GeneratorSettings):
    lr: PositiveFloat = 1e-3
    batch_size: PositiveInt = 50
    weight_decay: NonNegativeFloat = 1e-4
    softmax: bool = True
    sparsity: NonNegativeFloat = 1e-3
    """λ1: the weight of ‖A‖₁."""
    drift: NonNegativeFloat = 1
    """λ2."""
    decay: NonNegativeFloat = 1e-4
    """The weight of ½‖·‖² on m and A, and in the first task on B, beside `weight_decay`."""


class Decomposed(nn.Module):
    """One layer: B, m, A, α and the bias, and the K_j of the client that is loaded."""

    def __init__(self, layer: nn.Linear, clients: int) -> None:
        super().__init__()
        weight, bound = layer.weight.detach(), layer.in_features**-0.5
        self.base = nn.Parameter(weight.clone())
        self.sparse = nn.Parameter(torch.empty(weight.shape).uniform_(-bound, bound))
        self.mask = nn.Parameter(torch.empty(len(weight)).uniform_(-bound, bound))
        self.attention = nn.Parameter(torch.zeros(clients))
        self.bias = nn.Parameter(layer.bias.detach().clone())
        self.knowledge: Tensor | None = None
        """[clients, outputs, inputs], with zeros for a client that has sent none."""

    def own_weight(self) -> Tensor:
        return torch.addcmul(self.sparse, self.mask.sigmoid()[:, None], self.base)

    def weight(self) -> Tensor:
        if self.knowledge is None:
            return self.own_weight()
        return self.own_weight() + torch.tensordot(self.attention, self.knowledge, dims=1)


class FedWeIT(Generating[Settings]):
    """A client keeps `model/…` and the K_j as `knowledge/LAYER/j`. It also keeps the mean of the
    whole weights with which it ended its tasks as `past/LAYER`, and their number as `tasks`."""

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.generator = Generator(self.backbone, settings, relu=True, softmax=settings.softmax)
        self.layers = {n: Decomposed(getattr(self.generator, n), setup.clients) for n in LAYERS}
        self.model = nn.ModuleDict(self.layers).to(self.device)
        self.initial = snapshot(self.model)

    def start(self) -> State:
        return {f"shared/{name}.base": self.initial[f"{name}.base"] for name in LAYERS}

    def send(self, server: State, turn: Turn) -> Message:
        return under("shared", within("shared", server))

    def load(self, client: State, weights: Message) -> None:
        restore(self.model, weights)
        for name, layer in self.layers.items():
            layer.knowledge = None
            if known := within(f"knowledge/{name}", client):
                none = torch.zeros(layer.base.shape)
                parts = [known.get(str(peer), none) for peer in range(self.setup.clients)]
                layer.knowledge = torch.stack(parts).to(self.device)

    def generator_weights(self) -> State:
        weights = {f"{name}.weight": layer.weight() for name, layer in self.layers.items()}
        return weights | {f"{name}.bias": layer.bias for name, layer in self.layers.items()}

    def opening(self) -> list[Exchange]:
        return [Exchange("transfer", self.begin_task, send=lambda server, turn: server)]

    def begin_task(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        client.update(under("knowledge", within("knowledge", message)))
        return {}

    def penalties(self, past: Message, tasks: int, is_first: bool) -> Losses:
        """Σ_i ½‖W_own − W_i‖² over the past tasks is, but for a constant, that to their mean."""
        settings, layers = self.settings, self.layers.values()
        decayed = [part for layer in layers for part in (layer.sparse, layer.mask)]
        if is_first:
            decayed += [layer.base for layer in layers]
        sizes = [layer.sparse.abs().sum() for layer in layers]
        squares = [parameter.square().sum() for parameter in decayed]
        terms = {
            "sparsity": settings.sparsity * torch.stack(sizes).sum(),
            "decay": settings.decay / 2 * torch.stack(squares).sum(),
        }
        if past:
            moves = [(self.layers[name].own_weight() - past[name]).square().sum() for name in past]
            terms["drift"] = settings.drift * tasks / 2 * torch.stack(moves).sum()
        return terms

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        weights = self.initial | within("model", client) | within("shared", message)
        if turn.task.index:  # α is drawn anew in every round
            weights |= {f"{name}.attention": torch.rand(self.setup.clients) for name in LAYERS}
        self.load(client, weights)
        past, tasks = to_device(within("past", client), self.device), int(client.get("tasks", 0))

        def losses(batch: Batch) -> Losses:
            weights = self.generator_weights()
            contexts = self.generator.using(weights, batch.frozen("mean0"), training=True)
            terms = self.cross_entropy(batch, contexts, turn.task.classes)
            return terms | self.penalties(past, tasks, turn.task.index == 0)

        fit(self.model.parameters(), losses, shard, turn, self.settings)
        client.update(under("model", snapshot(self.model)))
        return {f"shared/{name}.base": client[f"model/{name}.base"] for name in LAYERS}

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        server.update(average_uploads(replies, "shared", by_count=False))

    def closing(self) -> list[Exchange]:
        return [Exchange("knowledge", self.end_task, merge=self.store_knowledge)]

    def end_task(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        if not (weights := within("model", client)):  # it has not yet taken part in a round
            return {}
        self.load(client, weights)
        tasks = int(client.get("tasks", 0))
        for name, layer in self.layers.items():
            total = keep(layer.weight()) + tasks * client.get(f"past/{name}", 0)
            client[f"past/{name}"] = total / (tasks + 1)
        client["tasks"] = torch.tensor(tasks + 1)
        return {f"knowledge/{name}/{turn.client}": weights[f"{name}.sparse"] for name in LAYERS}

    def store_knowledge(self, server: State, replies: Replies, turn: Turn) -> None:
        for reply in replies.values():
            server.update(reply)

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        """The model as local training left it; the downloaded base if there has been none."""
        self.load(client, within("model", client) or self.initial | within("shared", message))
        weights = self.generator_weights()
        return lambda batch: self.classify(
            batch, self.generator.using(weights, batch.frozen("mean0")), classes
        )


METHOD = FedWeIT
