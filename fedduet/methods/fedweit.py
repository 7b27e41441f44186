"""FedWeIT (Yoon et al., "Federated Continual Learning with Weighted Inter-client Transfer", ICML
2021) on the prompt generator. Each layer's weight is W = diag(σ(m))·B + A + Σ_j α_j K_j: a shared
base under a private mask, a private sparse part, and all clients' sparse parts of the last task.

Departure: the original picks m, A and a head by the test image's task. There is no task id here,
so a client carries one m and one A through all tasks, as in MoAFCL's protocol.
"""

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedduet.data.stream import Classes
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Exchange, Predictor, Setup, Turn
from fedduet.federation.settings import About, Between
from fedduet.federation.state import Message, Replies, State, restore, snapshot, under, within
from fedduet.federation.training import Losses, fit
from fedduet.methods._generator import Generating, Generator, GeneratorSettings

ABOUT = About(
    "FedWeIT",
    features=True,
    personal=True,
    batch_dependent=True,
    template=False,
    open_vocabulary=True,
    search={"lr": Between(1e-5, 1e-2), "drift": Between(1.0, 1e3), "softmax": [True, False]},
)
LAYERS = ("body", "head")


class Settings(GeneratorSettings):
    lr: PositiveFloat = 1e-3
    batch_size: PositiveInt = 50
    softmax: bool = True
    sparsity: NonNegativeFloat = 1e-3
    """λ1: the weight of ‖A‖₁, and the size up to which an entry of A counts as zero."""
    drift: NonNegativeFloat = 100
    """λ2."""
    decay: NonNegativeFloat = 1e-4
    """w. It stands in for the optimiser's weight decay."""
    uploaded_rows: float = Field(0.7, gt=0, le=1)


class Decomposed(nn.Module):
    """One layer: B, m, A, α and the bias, and the K_j of the client that is loaded."""

    def __init__(self, layer: nn.Linear, clients: int) -> None:
        super().__init__()
        weight, self.bound = layer.weight.detach(), layer.in_features**-0.5
        self.base, self.sparse = nn.Parameter(weight.clone()), nn.Parameter(weight / 3)
        self.mask = nn.Parameter(torch.empty(len(weight)).uniform_(-self.bound, self.bound))
        self.attention = nn.Parameter(torch.zeros(clients))
        self.bias = nn.Parameter(layer.bias.detach().clone())
        self.knowledge: dict[int, Tensor] = {}

    def weight(self, threshold: float = 0) -> Tensor:
        sparse = nn.functional.hardshrink(self.sparse, threshold) if threshold else self.sparse
        weight = torch.addcmul(sparse, self.mask.sigmoid()[:, None], self.base)
        for peer, knowledge in self.knowledge.items():
            weight = torch.addcmul(weight, self.attention[peer], knowledge)
        return weight


def pack(sparse: Tensor, threshold: float) -> State:
    """The entries above `threshold`, and one bit per entry that says where they stand."""
    kept = sparse.abs() > threshold
    return {"values": sparse[kept], "bits": torch.from_numpy(np.packbits(kept.numpy()))}


def unpack(packed: Message, shape: torch.Size) -> Tensor:
    kept = torch.from_numpy(np.unpackbits(packed["bits"].numpy(), count=shape.numel()))
    return torch.zeros(shape).masked_scatter(kept.view(shape).bool(), packed["values"])


class FedWeIT(Generating[Settings]):
    """A client keeps `model/…`, the K_j as `knowledge/LAYER/j/…`, B* as `anchor/LAYER`, and
    Σ_i σ(m_i)² over its finished tasks as `importance/LAYER`."""

    resizes = "(base|knowledge)/.*"

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.generator = Generator(self.backbone, settings, relu=True, softmax=settings.softmax)
        self.layers = {n: Decomposed(getattr(self.generator, n), setup.clients) for n in LAYERS}
        self.model = nn.ModuleDict(self.layers).to(self.device)
        self.initial = snapshot(self.model)

    def start(self) -> State:
        server: State = {}
        for name in LAYERS:
            base = self.initial[f"{name}.base"]
            server |= {f"base/{name}/rows": torch.arange(len(base)), f"base/{name}/values": base}
        return server

    def send(self, server: State, turn: Turn) -> Message:
        return under("base", within("base", server))

    def weights(self, client: State, message: Message) -> State:
        """The client's weights, with the downloaded rows in place of its own."""
        weights = self.initial | within("model", client)
        for name in LAYERS:
            rows, values = message[f"base/{name}/rows"], message[f"base/{name}/values"]
            weights[f"{name}.base"] = weights[f"{name}.base"].index_copy(0, rows, values)
        return weights

    def load(self, client: State, message: Message) -> None:
        restore(self.model, self.weights(client, message))
        for name, layer in self.layers.items():
            packed = {j: within(f"knowledge/{name}/{j}", client) for j in range(self.setup.clients)}
            layer.knowledge = {
                j: unpack(entries, layer.base.shape).to(self.device)
                for j, entries in packed.items()
                if entries
            }

    def generator_weights(self, threshold: float = 0) -> State:
        weights = {f"{name}.weight": layer.weight(threshold) for name, layer in self.layers.items()}
        return weights | {f"{name}.bias": layer.bias for name, layer in self.layers.items()}

    def opening(self) -> list[Exchange]:
        return [Exchange("transfer", self.begin_task, send=lambda server, turn: server)]

    def begin_task(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        weights = self.weights(client, message)
        for name, layer in self.layers.items():
            if f"model/{name}.mask" not in client:
                weights[f"{name}.mask"] = layer.bound * (2 * torch.rand(len(layer.mask)) - 1)
            if turn.task.index:
                weights[f"{name}.attention"] = torch.rand(self.setup.clients)
            client[f"anchor/{name}"] = weights[f"{name}.base"]
        client.update(under("model", weights) | under("knowledge", within("knowledge", message)))
        return {}

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        self.load(client, message)
        settings = self.settings
        memory = [
            (
                layer,
                client[f"anchor/{n}"].to(self.device),
                client[f"importance/{n}"].to(self.device),
            )
            for n, layer in self.layers.items()
            if f"importance/{n}" in client
        ]
        decayed = [p for layer in self.layers.values() for p in (layer.sparse, layer.mask)]
        if turn.task.index == 0:
            decayed += [layer.base for layer in self.layers.values()]

        def losses(batch: Batch) -> Losses:
            weights = self.generator_weights()
            contexts = self.generator.using(weights, batch.frozen("mean0"), training=True)
            terms = self.cross_entropy(batch, contexts, turn.task.classes)
            sizes = [layer.sparse.abs().sum() for layer in self.layers.values()]
            squares = [parameter.square().sum() for parameter in decayed]
            terms["sparsity"] = settings.sparsity * torch.stack(sizes).sum()
            terms["decay"] = settings.decay / 2 * torch.stack(squares).sum()
            if memory:
                moves = [w @ (layer.base - b).square().sum(dim=1) for layer, b, w in memory]
                terms["drift"] = settings.drift / 2 * torch.stack(moves).sum()
            return terms

        fit(self.model.parameters(), losses, shard, turn, settings)
        client.update(under("model", snapshot(self.model)))
        reply: State = {}
        for name in LAYERS:
            mask, base = client[f"model/{name}.mask"], client[f"model/{name}.base"]
            rows = mask.abs().topk(max(1, round(settings.uploaded_rows * len(mask)))).indices
            reply |= {f"base/{name}/rows": rows, f"base/{name}/values": base[rows]}
        return reply

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        """Each row becomes the mean over the clients that sent it."""
        for name in LAYERS:
            total = torch.zeros_like(self.initial[f"{name}.base"])
            senders = torch.zeros(len(total))
            for reply in replies.values():
                total[reply[f"base/{name}/rows"]] += reply[f"base/{name}/values"]
                senders[reply[f"base/{name}/rows"]] += 1
            server[f"base/{name}/rows"] = rows = senders.nonzero()[:, 0]
            server[f"base/{name}/values"] = total[rows] / senders[rows, None]

    def closing(self) -> list[Exchange]:
        return [Exchange("knowledge", self.end_task, merge=self.store_knowledge)]

    def end_task(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        reply: State = {}
        for name in LAYERS:
            mask, sparse = client[f"model/{name}.mask"], client[f"model/{name}.sparse"]
            client[f"importance/{name}"] = mask.sigmoid() ** 2 + client.get(f"importance/{name}", 0)
            packed = pack(sparse, self.settings.sparsity)
            turn.notes[f"{name}_density"] = len(packed["values"]) / sparse.numel()
            reply |= under(f"knowledge/{name}/{turn.client}", packed)
        return reply

    def store_knowledge(self, server: State, replies: Replies, turn: Turn) -> None:
        for reply in replies.values():
            server.update(reply)

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        self.load(client, message)
        weights = self.generator_weights(self.settings.sparsity)
        return lambda batch: self.classify(
            batch, self.generator.using(weights, batch.frozen("mean0")), classes
        )


METHOD = FedWeIT
