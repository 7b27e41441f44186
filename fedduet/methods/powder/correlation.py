"""The server's two correlation matrices.

A slot's signatures are [classes, L, M]: each class's mean α over the M components that were open
when its client measured it.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def similarity(a: Tensor, b: Tensor, power: float) -> Tensor:
    """[len(a), len(b)]: the mean over blocks of the cosine on shared components, to the `power`."""
    shared = min(a.shape[-1], b.shape[-1])
    a, b = (F.normalize(x[..., :shared].double(), dim=-1) for x in (a, b))
    return (torch.einsum("alm,blm->ab", a, b) / a.shape[1]).clamp(min=0).pow(power).float()


def slot_correlation(signatures: Sequence[Tensor], power: float) -> Tensor:
    """G [slots, slots], whose rows sum to 1."""
    means = [classes.mean(dim=0, keepdim=True) for classes in signatures]
    rows = [torch.cat([similarity(a, b, power) for b in means], dim=1) for a in means]
    return F.normalize(torch.cat(rows), p=1, dim=1)


def class_correlation(signatures: Sequence[Tensor], slot: int, power: float, kept: int) -> Tensor:
    """The `kept` largest entries in each of one slot's rows of H, scaled to sum to 1."""
    signature = signatures[slot]
    parts = [
        torch.eye(len(signature)) if other == slot else similarity(signature, classes, power)
        for other, classes in enumerate(signatures)
    ]
    rows = torch.cat(parts, dim=1)
    return F.normalize(rows.topk(min(kept, rows.shape[1])).values, p=1, dim=1)
