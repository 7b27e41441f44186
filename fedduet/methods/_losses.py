"""Loss terms that several baselines share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedduet.federation.state import Message


def distillation(student: Tensor, teacher: Tensor, temperature: float = 2) -> Tensor:
    """The batch mean of −Σ_k softmax(teacher/T)_k · log softmax(student/T)_k, with no T² factor."""
    return F.cross_entropy(student / temperature, (teacher.detach() / temperature).softmax(dim=-1))


def half_squared_distance(module: nn.Module, anchor: Message, weight: Message | None = None) -> Any:
    """½ Σ_i F_i (θ_i − θ*_i)² over a module's parameters, with F = 1 unless `weight` is given."""
    terms = [
        _HalfSquare.apply(value, anchor[name], weight[name] if weight else None)
        for name, value in module.named_parameters()
    ]
    return torch.stack(terms).sum()


class _HalfSquare(torch.autograd.Function):
    """Keeps one tensor for the backward pass; autograd would make several of the model's size."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, anchor: Tensor, weight: Tensor | None) -> Tensor:
        offset = value - anchor
        slope = offset if weight is None else weight * offset
        ctx.save_for_backward(slope)
        return slope.flatten() @ offset.flatten() / 2

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0] * ctx.saved_tensors[0], None, None
