"""Local training: the one optimisation loop that all gradient methods use."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fedduet.backbone.casts import cast_once
from fedduet.backbone.clip import Backbone
from fedduet.core.errors import Diverged
from fedduet.federation.examples import Batch, Examples
from fedduet.federation.method import Turn
from fedduet.federation.settings import TrainSettings

Losses = dict[str, Tensor]
"""Named terms, already weighted. Their sum is minimised."""
LOSS_SCALE = 1024.0
"""Keeps small gradients above float16's range. Each round starts from it, so it is no state."""


def fit(
    parameters: Iterable[Tensor] | list[dict[str, Any]] | torch.optim.Optimizer,
    losses: Callable[[Batch], Losses] | Sequence[Callable[[Batch], Losses]],
    shard: Examples,
    turn: Turn,
    settings: TrainSettings,
    *,
    adjust: Callable[[Batch], None] | None = None,
    smallest_batch: int = 1,
    rate: Callable[[int], float] | None = None,
) -> float:
    """Train with a fresh optimiser, and return the last epoch's mean loss.

    If `losses` is a list of functions, each takes a step of its own on every batch. `adjust` may
    change the gradients before each step, and `rate` gives a batch's factor on the learning rate in
    place of the settings' schedule. Each term's mean goes into `turn.notes`; reading those is the
    only time that the host waits for the device.
    """
    optimiser = optimiser_for(parameters, settings)
    functions = [losses] if callable(losses) else losses
    optimiser.zero_grad()  # an earlier call, perhaps another client's, may have left gradients
    float16 = shard.images.backbone.precision == torch.float16
    scaler = torch.amp.GradScaler(shard.device.type, LOSS_SCALE, enabled=float16)
    groups = optimiser.param_groups
    rates = [group["lr"] for group in groups]
    trained = [parameter for group in groups for parameter in group["params"]]
    steps, step = settings.epochs * math.ceil(len(shard) / settings.batch_size), 0

    def take_step(terms: Losses, batch: Batch) -> None:
        scaler.scale(torch.stack(list(terms.values())).sum()).backward(inputs=trained)
        scaler.unscale_(optimiser)
        if adjust:
            adjust(batch)
        if settings.clip_norm:
            torch.nn.utils.clip_grad_norm_(trained, settings.clip_norm, foreach=True)
        scaler.step(optimiser)  # after an overflow it skips the step, and halves the scale
        scaler.update()
        optimiser.zero_grad()

    with cast_once(shard.images.backbone.model):
        for _ in range(settings.epochs):
            sums: Losses = {}
            seen = 0
            for batch in shard.batches(settings.batch_size, turn.rng):
                if len(batch) < smallest_batch:
                    continue
                factor = rate(step) if rate else schedule(step, steps, settings.warmup_steps)
                for group, full in zip(groups, rates, strict=True):
                    group["lr"] = full * factor
                for function in functions:
                    terms = function(batch)
                    take_step(terms, batch)
                    for name, term in terms.items():
                        sums[name] = sums.get(name, 0) + term.detach() * len(batch)
                step, seen = step + 1, seen + len(batch)
    means = {name: float(total) / seen for name, total in sums.items()}
    total = sum(means.values())
    if not math.isfinite(total):
        raise Diverged(
            f"training diverged in task {turn.task.index + 1}, round {turn.round + 1}, on client "
            f"{turn.client}: the losses are {means}. Lower the method's lr under `settings`."
        )
    turn.notes.update(means | ({"loss_scale": scaler.get_scale()} if float16 else {}))
    return total


def gradients(
    loss: Tensor, parameters: Sequence[Tensor], backbone: Backbone, retain_graph: bool = False
) -> Sequence[Tensor]:
    """The gradients of a loss outside `fit`. In float16, one that overflows counts as zero."""
    float16 = backbone.precision == torch.float16
    scaled = loss * LOSS_SCALE if float16 else loss
    found = torch.autograd.grad(
        scaled, parameters, retain_graph=retain_graph, materialize_grads=True
    )
    return [g.nan_to_num(0, 0, 0) / LOSS_SCALE for g in found] if float16 else found


def schedule(step: int, steps: int, warmup_steps: int | None) -> float:
    """The factor on the learning rate at `step` (from 0) of a round's `steps`."""
    if warmup_steps is None:
        return 1.0
    warmup = min(warmup_steps, steps // 4)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def optimiser_for(parameters: Any, settings: TrainSettings) -> torch.optim.Optimizer:
    """The one that the settings describe. Pass it to several calls of `fit` to keep its state."""
    if isinstance(parameters, torch.optim.Optimizer):
        return parameters
    common: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if settings.optimiser == "sgd":
        sgd = torch.optim.SGD(parameters, momentum=settings.betas[0], fused=True, **common)
        # Fused SGD leaves its momentum uninitialised if the first step is skipped.
        for parameter in (p for group in sgd.param_groups for p in group["params"]):
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    kind = torch.optim.AdamW if settings.optimiser == "adamw" else torch.optim.Adam
    return kind(parameters, betas=settings.betas, eps=settings.eps, fused=True, **common)
