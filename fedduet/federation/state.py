"""States and messages: flat dictionaries of tensors on the host.

A tensor in one is never changed in place; its entry is replaced. That lets the server and all
clients share one copy of a download.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from fedduet.core.errors import UserError

State = dict[str, Tensor]
Message = Mapping[str, Tensor]
Replies = Mapping[int, Message]
"""Uploads by client, in the order of the clients' numbers."""


def under(prefix: str, entries: Message) -> State:
    """`entries` with `prefix/` before each name."""
    return {f"{prefix}/{name}": value for name, value in entries.items()}


def within(prefix: str, entries: Message) -> State:
    """The entries under `prefix/`, without it."""
    start = f"{prefix}/"
    return {name[len(start) :]: v for name, v in entries.items() if name.startswith(start)}


def keep(value: Tensor) -> Tensor:
    """A copy on the host that later training cannot change."""
    return value.detach().to("cpu", copy=True)


def snapshot(module: nn.Module) -> State:
    return {name: keep(value) for name, value in module.named_parameters()}


@torch.no_grad()
def restore(module: nn.Module, state: Message) -> None:
    for name, value in module.named_parameters():
        value.copy_(_shaped_like(value, state[name], name))


def _shaped_like(model: Tensor, value: Tensor, name: str) -> Tensor:
    if value.shape != model.shape:
        raise UserError(f"{name!r} has the shape {tuple(value.shape)}, not {tuple(model.shape)}.")
    return value


def to_device(entries: Message, device: torch.device) -> State:
    return {name: value.to(device) for name, value in entries.items()}


def average(states: Sequence[Message], weights: Iterable[float] | None = None) -> State:
    """Σ w_c θ_c / Σ w_c for each entry; the plain mean without `weights`."""
    shares = [1.0] * len(states) if weights is None else list(weights)
    mean = {name: torch.zeros_like(value) for name, value in states[0].items()}
    for state, share in zip(states, shares, strict=True):
        for name, value in mean.items():
            value.add_(_shaped_like(value, state[name], name), alpha=share / sum(shares))
    return mean


def average_uploads(replies: Replies, prefix: str, *, by_count: bool) -> State:
    """The mean of the uploads' entries under `prefix`, optionally weighted by their `count`."""
    counts = [float(reply["count"]) for reply in replies.values()] if by_count else None
    return under(prefix, average([within(prefix, reply) for reply in replies.values()], counts))
