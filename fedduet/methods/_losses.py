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
    names, values = zip(*module.named_parameters(), strict=True)
    weights = [weight[name] for name in names] if weight else None
    return _HalfSquares.apply([anchor[name] for name in names], weights, *values)


class _HalfSquares(torch.autograd.Function):
    """Each operator covers all the parameters, and one copy of them is kept for the backward pass.

    Autograd would call several operators for each parameter, and make several copies.
    """

    @staticmethod
    def forward(
        ctx: Any, anchors: list[Tensor], weights: list[Tensor] | None, *values: Tensor
    ) -> Tensor:
        offsets = torch._foreach_sub(values, anchors)
        if weights is None:
            ctx.slopes = offsets
            return torch.stack(torch._foreach_norm(offsets)).square().sum() / 2
        ctx.slopes = torch._foreach_mul(offsets, weights)
        torch._foreach_mul_(offsets, ctx.slopes)
        return torch.stack(torch._foreach_norm(offsets, 1)).sum() / 2

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """The slopes are scaled in place, so there can be only one backward pass."""
        slopes = ctx.slopes
        del ctx.slopes
        torch._foreach_mul_(slopes, gradients[0])
        return None, None, *slopes
