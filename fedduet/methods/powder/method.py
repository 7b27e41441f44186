"""Powder's protocol and local training."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedduet.backbone.blocks import Attached
from fedduet.data.stream import Classes, Task
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Exchange, Prediction, Predictor, Setup, Turn
from fedduet.federation.settings import TrainSettings
from fedduet.federation.state import Message, Replies, State, keep, to_device, under, within
from fedduet.federation.training import Losses, fit
from fedduet.methods._components import (
    PARTS,
    affinity,
    cosine_by_epoch,
    new_components,
    prompted_blocks,
    weighted_prompts,
)
from fedduet.methods._head import WithHead
from fedduet.methods.powder.correlation import class_correlation, slot_correlation

BLOCKS = (4, 5, 6)
SCHEDULE_EPOCHS = 50
"""The rate falls as if a round had so many epochs, and from its third epoch on."""


class Settings(TrainSettings):
    lr: PositiveFloat = 0.005
    batch_size: PositiveInt = 64
    components: PositiveInt = 10
    """Per slot and block."""
    tokens: PositiveInt = 8
    top_k: PositiveInt = 3
    """The slots that a client trains with, and the entries kept in a row of H."""
    power: PositiveFloat = 30
    temperature: PositiveFloat = 3
    distillation_weight: NonNegativeFloat = 1


def dual_distillation(
    student: Tensor, teacher: Tensor, labels: Tensor, closeness: Tensor, temperature: float
) -> Tensor:
    """τ² Σ_b w_b KL(teacher ‖ student) without the true class, for w = softmax(1 − `closeness`)."""
    others = torch.arange(student.shape[1] - 1, device=labels.device)
    others = others + (others >= labels[:, None])
    new, old = ((x.gather(1, others) / temperature).log_softmax(dim=1) for x in (student, teacher))
    divergence = F.kl_div(new, old, reduction="none", log_target=True).sum(dim=1)
    return temperature**2 * (1 - closeness).softmax(dim=0) @ divergence


class Powder(WithHead[Settings]):
    """The server keeps `slot/i/…`, `signature/i`, G as `correlation`, and as `first_correlation`
    each slot's row of G from its own task. For each client it keeps its current slot `own/c`, all
    its slots `owned/c/TASK`, and its rows of H `related/c`. A slot holds components and the rows of
    a head. A client keeps a copy of its current slot."""

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.blocks = prompted_blocks(self.backbone, BLOCKS)

    def start(self) -> State:
        return {"correlation": torch.zeros(0, 0), "first_correlation": torch.zeros(0, 0)}

    def slots(self, server: State) -> list[State]:
        return [within(f"slot/{i}", server) for i in range(len(server["correlation"]))]

    def mixtures(self, server: State, rows: Tensor, parts: Sequence[str] = PARTS) -> State:
        """Θ̄_i = Σ_j G_ij Θ_j for these `rows` of G, as one set of components."""
        slots = self.slots(server)
        stacked = {part: torch.stack([slot[part] for slot in slots], dim=1) for part in parts}
        return {
            n: torch.einsum("ij,lj...->li...", rows, x).flatten(1, 2) for n, x in stacked.items()
        }

    def opening(self) -> list[Exchange]:
        return [
            Exchange("enrol", lambda *_: {}, merge=self.open_slots),
            Exchange("correlate", self.sign, self.send_keys, self.correlate),
        ]

    def open_slots(self, server: State, replies: Replies, turn: Turn) -> None:
        settings, slots = self.settings, self.slots(server)
        shape = (len(self.blocks), settings.components, settings.tokens, self.backbone.image_width)
        for client in replies:
            server[f"own/{client}"] = torch.tensor(len(slots))
            server[f"owned/{client}/{turn.task.index}"] = server[f"own/{client}"]
            head = self.unlearned_head(len(turn.task.classes))
            slots.append(new_components(*shape, slots) | head)
            server.update(under(f"slot/{len(slots) - 1}", slots[-1]))
        for name in ("correlation", "first_correlation"):
            server[name] = torch.block_diag(server[name], torch.eye(len(replies)))

    def send_keys(self, server: State, turn: Turn) -> Message:
        message = under("all", self.mixtures(server, server["first_correlation"], ("key", "mask")))
        if turn.round < 0:
            message |= under("slot", self.slots(server)[server[f"own/{turn.client}"]])
        return message

    def sign(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        """The signature of each class that the client holds."""
        client.update(within("slot", message))
        keys = to_device(within("all", message), self.device)
        weights = affinity(shard.frozen("class_token"), keys["key"], keys["mask"])
        held = shard.labels.unique()
        members = F.normalize((held[:, None] == shard.labels).float(), p=1, dim=1)
        return {
            "signature": keep(torch.einsum("cb,lbm->clm", members, weights)),
            "held": keep(held),
        }

    def store_signatures(self, server: State, replies: Replies, turn: Turn) -> None:
        for client, reply in replies.items():
            server[f"signature/{int(server[f'own/{client}'])}"] = reply["signature"]

    def correlate(self, server: State, replies: Replies, turn: Turn) -> None:
        self.store_signatures(server, replies, turn)
        signatures = [server[f"signature/{i}"] for i in range(len(server["correlation"]))]
        power, kept = self.settings.power, self.settings.top_k
        server["correlation"] = slot_correlation(signatures, power)
        older = len(signatures) - len(replies)
        first = server["first_correlation"][:older], server["correlation"][older:]
        server["first_correlation"] = torch.cat(first)
        for client, reply in replies.items():
            rows = class_correlation(signatures, int(server[f"own/{client}"]), power, kept)
            every_class = rows.new_zeros(len(turn.task.classes), rows.shape[1])
            server[f"related/{client}"] = every_class.index_copy(0, reply["held"], rows)

    def nearest(self, server: State, slot: Tensor) -> Tensor:
        """The rows of G for the k slots that correlate most with `slot`."""
        order = server["correlation"][slot].argsort(descending=True, stable=True)
        return server["correlation"][order[: self.settings.top_k]]

    def send(self, server: State, turn: Turn) -> Message:
        held = server[f"own/{turn.client}"]
        rows = self.nearest(server, held)
        return {
            **self.mixtures(server, rows),
            "shares": rows[:, held],
            "related": server[f"related/{turn.client}"],
        }

    def class_token(self, batch: Batch, stem: Tensor, components: Message) -> Tensor:
        """z [B, W], from the `stem` of tokens that enters the first prompted block."""
        weights = affinity(batch.frozen("class_token"), components["key"], components["mask"])
        slots = weights.shape[-1] // self.settings.components
        prompts = weighted_prompts(weights, components["prompt"]) / slots
        attached = Attached(tokens=dict(zip(self.blocks, prompts, strict=True)))
        return self.backbone.class_token(stem, attached, self.blocks[0])

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        settings, classes = self.settings, turn.task.classes
        received, before = to_device(message, self.device), to_device(client, self.device)
        closeness = received["related"].amax(dim=1)
        trained = {name: nn.Parameter(value.clone()) for name, value in before.items()}
        head, head_before = self.head(trained, classes), self.head(before, classes)

        def losses(batch: Batch) -> Losses:
            # Θ_o enters mixture i with the weight G_io, so that mixture follows its moves.
            moves = {
                part: torch.einsum(
                    "i,l...->li...", received["shares"], trained[part] - before[part]
                )
                for part in PARTS
            }
            mixtures = {part: received[part] + moves[part].flatten(1, 2) for part in PARTS}
            stem = self.backbone.image_tokens(batch.pixels, self.blocks[0])
            logits = head(self.class_token(batch, stem, mixtures)).logits
            terms = {"cross_entropy": F.cross_entropy(logits, batch.labels)}
            if turn.task.index or turn.round:
                teacher = head_before(self.class_token(batch, stem, received)).logits
                terms["distillation"] = settings.distillation_weight * dual_distillation(
                    logits, teacher, batch.labels, closeness[batch.labels], settings.temperature
                )
            return terms

        rate = cosine_by_epoch(
            math.ceil(len(shard) / settings.batch_size), SCHEDULE_EPOCHS, delay=1
        )
        fit(trained.values(), losses, shard, turn, settings, rate=rate)
        client.update({part: keep(value) for part, value in trained.items()})
        return dict(client)

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        for client, reply in replies.items():
            server.update(under(f"slot/{int(server[f'own/{client}'])}", reply))

    def closing(self) -> list[Exchange]:
        return [Exchange("refresh", self.sign, self.send_keys, self.store_signatures)]

    def mean_head(self, server: State, task: Task) -> State:
        """A row for each of the dataset's classes: the mean over the slots that have one."""
        head, slots = self.unlearned_head(len(self.setup.classes)), self.slots(server)
        counts = torch.zeros(len(self.setup.classes))
        for name, slot in within("owned", server).items():
            classes = list(task.so_far[int(name.partition("/")[2])].classes)
            counts[classes] += 1
            for part, rows in head.items():
                rows[classes] += slots[slot][part]
        counts = counts.clamp(min=1)
        return {"weight": head["weight"] / counts[:, None], "bias": head["bias"] / counts}

    def deploy(self, server: State, turn: Turn) -> Message:
        """All mixtures, and the mean head. Where tests name their task, also the mixtures and the
        head that the client trained it with, filed under the task's first class."""
        message = under("all", self.mixtures(server, server["correlation"]))
        message |= under("head", self.mean_head(server, turn.task))
        for task in turn.task.so_far if turn.task.stream == "task" else ():
            if (slot := server.get(f"owned/{turn.client}/{task.index}")) is not None:
                mixtures = self.mixtures(server, self.nearest(server, slot))
                message |= under(f"given/{task.classes[0]}", self.slots(server)[slot] | mixtures)
        return message

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        model = within(f"given/{classes[0]}", message)
        if not model or len(model.get("bias", classes)) != len(classes):  # no one task is named
            rows = {name: value[list(classes)] for name, value in within("head", message).items()}
            model = within("all", message) | rows
        model = to_device(model, self.device)
        head = self.head(model, classes)

        def predict(batch: Batch) -> Prediction:
            stem = self.backbone.image_tokens(batch.pixels, self.blocks[0])
            return head(self.class_token(batch, stem, model))

        return predict
