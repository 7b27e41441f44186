"""LoRM (Salami et al., "Closed-form merging of parameter-efficient modules for Federated Continual
Learning", ICLR 2025).

Each task trains a new low-rank update BA of every projection in the image tower, and its rows of a
linear head. Rounds train B and A in turn. With the other factor fixed, the server can solve for the
one whose outputs are nearest to the clients', from the Gram matrices of the layers' inputs. The
tasks' updates are merged in the same way. As in the authors' settings, a projection's Gram matrix
is its diagonal, and the head's has its other entries halved.

Departures: the tower is CLIP's, not an ImageNet-21k ViT; query, key and value have an A each, where
the original shares one; the last block's Gram matrices cover only the tokens that reach the output;
Gram matrices are taken under the task's own update, where the original averages it with those of
earlier tasks; images are not augmented unless `random_crop` is set.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from fedduet.backbone.blocks import PROJECTIONS, Attached
from fedduet.backbone.tuning import Tuning
from fedduet.data.stream import Classes
from fedduet.federation.examples import INFERENCE_BATCH, Batch, Examples
from fedduet.federation.method import Exchange, Method, Prediction, Predictor, Setup, Turn
from fedduet.federation.settings import About, Between, Optimiser, Share, TrainSettings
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

ABOUT = About("LoRM", template=False, search={"lr": Between(1e-5, 1e-2), "rank": [1, 4, 16]})


class Settings(TrainSettings):
    epochs: PositiveInt = 5
    optimiser: Optimiser = "adamw"
    lr: PositiveFloat = 3e-4
    rank: PositiveInt = 16
    head_coupling: Share = 0.5
    """The factor on the head's Gram matrix, off its diagonal."""


def merge_a(factors: Sequence[Tensor], grams: Sequence[Tensor]) -> Tensor:
    """(Σ A_i G_i)(Σ G_i)⁺, for diagonals G_i."""
    weighted = torch.stack([a * gram for a, gram in zip(factors, grams, strict=True)])
    return weighted.sum(dim=0) / torch.stack(list(grams)).sum(dim=0).clamp_min(1e-30)


def merge_b(factors: Sequence[Tensor], a: Tensor, grams: Sequence[Tensor]) -> Tensor:
    """(Σ B_i A G_i) Aᵀ (A Σ G_i Aᵀ)⁺, for diagonals G_i."""
    return regmean(factors, [(a.double() * gram) @ a.double().T for gram in grams])


def regmean(weights: Sequence[Tensor], grams: Sequence[Tensor]) -> Tensor:
    """(Σ W_i G_i)(Σ G_i)⁺ (Jin et al., 2023)."""
    full = torch.stack(list(grams)).double()
    weighted = (torch.stack(list(weights)).double() @ full).sum(dim=0)
    return (weighted @ torch.linalg.pinv(full.sum(dim=0), hermitian=True)).float()


class Lorm(Method[Settings]):
    """The server has the task's `lora/…`, the whole `classifier/…`, and the sums `past/…`."""

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.tuning = self.new_tuning()
        self.layers = [n.removesuffix(".A") for n in snapshot(self.tuning) if n.endswith(".A")]

    def new_tuning(self) -> Tuning:
        return Tuning(self.backbone, "image", PROJECTIONS, self.settings.rank)

    def token(self, batch: Batch, attached: Attached) -> Tensor:
        return self.backbone.class_token(self.backbone.image_tokens(batch.pixels), attached)

    def attach(self, term: Callable[[str, Tensor], Tensor]) -> Attached:
        inside: dict[int, dict[str, Any]] = defaultdict(dict)
        for layer in self.layers:
            block, name = layer.split(".")
            inside[int(block)][name] = partial(term, layer)
        return Attached(inside=inside)

    def start(self) -> State:
        classes, width = len(self.setup.classes), self.backbone.image_width
        weight = torch.empty(classes, width).uniform_(-1, 1) / width**0.5
        state = {"classifier/weight": weight, "classifier/bias": torch.zeros(classes)}
        return state | under("lora", snapshot(self.tuning))

    def send(self, server: State, turn: Turn) -> Message:
        head = {n: v[list(turn.task.classes)] for n, v in within("classifier", server).items()}
        return under("lora", within("lora", server)) | under("head", head)

    def train(self, client: State, message: Message, shard: Examples, turn: Turn) -> Message:
        restore(self.tuning, within("lora", message))
        due, attached = "BA"[turn.round % 2], self.tuning.attached
        factors = {name: p for name, p in self.tuning.named_parameters() if name.endswith(due)}
        for name, parameter in self.tuning.named_parameters():
            parameter.requires_grad_(name in factors)
        head = {
            n: v.to(self.device, copy=True).requires_grad_()
            for n, v in within("head", message).items()
        }

        def losses(batch: Batch) -> Losses:
            logits = F.linear(self.token(batch, attached), head["weight"], head["bias"])
            return {"cross_entropy": F.cross_entropy(logits, batch.labels)}

        fit([*factors.values(), *head.values()], losses, shard, turn, self.settings)
        trained = under("lora", factors) | under("head", head)
        return {n: keep(v) for n, v in trained.items()} | self.grams(shard) | {"count": shard.count}

    @torch.no_grad()
    def grams(self, shard: Examples) -> State:
        """Of each projection's inputs, and of the head's, under the update that is loaded."""
        sums: dict[str, Any] = defaultdict(float)

        def watched(layer: str, x: Tensor) -> Tensor:
            sums[layer] += x.float().square().sum(dim=(0, 1))
            return self.tuning.get_submodule(layer)(x)

        for batch in shard.batches(INFERENCE_BATCH):
            token = self.token(batch, self.attach(watched))
            sums["head"] += token.T @ token
        sums["head"] = sums["head"].diag().diag().lerp(sums["head"], self.settings.head_coupling)
        return under("gram", {name: keep(total) for name, total in sums.items()})

    def merge(self, server: State, replies: Replies, turn: Turn) -> None:
        def each(name: str) -> list[Tensor]:
            return [reply[name] for reply in replies.values()]

        for layer in self.layers:
            a, b, grams = f"lora/{layer}.A", f"lora/{layer}.B", each(f"gram/{layer}")
            if turn.round % 2:
                server[a] = merge_a(each(a), grams)
            else:
                server[b] = merge_b(each(b), server[a], grams)
        head = within("head", average_uploads(replies, "head", by_count=True))
        head["weight"] = regmean(each("head/weight"), each("gram/head"))
        for name, rows in head.items():
            whole = server[f"classifier/{name}"]
            server[f"classifier/{name}"] = whole.index_copy(
                0, torch.tensor(turn.task.classes), rows
            )

    def closing(self) -> list[Exchange]:
        def work(client: State, message: Message, shard: Examples, turn: Turn) -> Message:
            restore(self.tuning, within("lora", message))
            return {name: gram for name, gram in self.grams(shard).items() if name != "gram/head"}

        return [Exchange("grams", work, self.send, self.merge_task)]

    def merge_task(self, server: State, replies: Replies, turn: Turn) -> None:
        for layer in self.layers:
            gram = torch.stack([reply[f"gram/{layer}"] for reply in replies.values()]).sum(dim=0)
            update = server[f"lora/{layer}.B"] @ server[f"lora/{layer}.A"]
            server[f"past/{layer}.gram"] = server.get(f"past/{layer}.gram", 0) + gram
            server[f"past/{layer}.sum"] = server.get(f"past/{layer}.sum", 0) + update * gram
        server.update(under("lora", snapshot(self.new_tuning())))

    def deploy(self, server: State, turn: Turn) -> Message:
        past = within("past", server)
        merged = {n: past[f"{n}.sum"] / past[f"{n}.gram"].clamp_min(1e-30) for n in self.layers}
        return under("update", merged) | under("classifier", within("classifier", server))

    def predictor(self, client: State, message: Message, classes: Classes) -> Predictor:
        updates = to_device(within("update", message), self.device)
        attached = self.attach(lambda layer, x: F.linear(x, updates[layer]))
        weight, bias = (
            message[f"classifier/{name}"][list(classes)].to(self.device)
            for name in ("weight", "bias")
        )

        def predict(batch: Batch) -> Prediction:
            token = self.token(batch, attached)
            return Prediction(F.linear(token, weight, bias), token, weight)

        return predict


METHOD = Lorm
