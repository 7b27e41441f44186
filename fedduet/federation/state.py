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


def same_entries(these: Message, those: Message) -> bool:
    """Whether both have the same names, and equal tensors under them."""
    if these.keys() != those.keys():
        return False
    return all(
        value is those[name] or torch.equal(value, those[name]) for name, value in these.items()
    )


def snapshot(module: nn.Module) -> State:
    """Copies of the module's parameters, and of buffers such as a BatchNorm's statistics."""
    tensors = dict(module.named_parameters()) | _persistent_buffers(module)
    return {name: keep(value) for name, value in tensors.items()}


@torch.no_grad()
def restore(module: nn.Module, state: Message) -> None:
    """Load a `snapshot`. It must have every parameter; a buffer that it lacks stays as it is."""
    for name, parameter in module.named_parameters():
        parameter.copy_(_shaped_like(parameter, state[name], name))
    for name, buffer in module.named_buffers():
        if name in state:
            buffer.copy_(_shaped_like(buffer, state[name], name))


def _persistent_buffers(module: nn.Module) -> State:
    """As in a `state_dict`, buffers that were registered with `persistent=False` are left out."""
    persistent = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in persistent}


def _shaped_like(model: Tensor, value: Tensor, name: str) -> Tensor:
    if value.shape != model.shape:
        raise UserError(f"{name!r} has the shape {tuple(value.shape)}, not {tuple(model.shape)}.")
    return value


def to_device(entries: Message, device: torch.device) -> State:
    return {name: value.to(device) for name, value in entries.items()}


def average(states: Sequence[Message], weights: Iterable[float] | None = None) -> State:
    """Σ w_c θ_c / Σ w_c for each entry; the plain mean without `weights`.

    Each entry keeps its type, so the mean of integers is rounded, and that of booleans is a vote.
    """
    shares = [1.0] * len(states) if weights is None else list(weights)
    whole, means = sum(shares), {}
    for name, first in states[0].items():
        is_discrete = not (first.is_floating_point() or first.is_complex())
        mean = torch.zeros_like(first, dtype=torch.float64 if is_discrete else first.dtype)
        for state, share in zip(states, shares, strict=True):
            mean.add_(_shaped_like(first, state[name], name), alpha=share / whole)
        means[name] = mean.round().to(first.dtype) if is_discrete else mean
    return means


def average_uploads(replies: Replies, prefix: str, *, by_count: bool) -> State:
    """The mean of the uploads' entries under `prefix`, optionally weighted by their `count`."""
    counts = [float(reply["count"]) for reply in replies.values()] if by_count else None
    return under(prefix, average([within(prefix, reply) for reply in replies.values()], counts))
