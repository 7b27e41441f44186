"""16-bit copies of frozen weights. Autocast alone would make them again at every step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_frozen: set[Tensor] = set()
_copies: dict[Tensor, Tensor] = {}


@contextmanager
def cast_once(model: nn.Module) -> Iterator[None]:
    """Within this block, the model's frozen weights must not change."""
    _frozen.update(weight for weight in model.parameters() if not weight.requires_grad)
    try:
        yield
    finally:
        _frozen.clear()
        _copies.clear()


def operand(weight: Tensor) -> Tensor:
    """A layer's bias or its transposed weight, as `torch.addmm` takes them."""
    if torch.compiler.is_compiling() or weight.requires_grad or weight not in _frozen:
        return _transposed(weight)
    device = weight.device.type
    if not torch.is_autocast_enabled(device):
        return _transposed(weight)
    if weight not in _copies:
        _copies[weight] = _transposed(weight).to(torch.get_autocast_dtype(device))
    return _copies[weight]


def _transposed(weight: Tensor) -> Tensor:
    return weight.T if weight.dim() == 2 else weight
