"""Turning a gradient so that it agrees with others, as GEM does."""

import torch
from torch import Tensor

RIDGE, LONGEST = 1e-3, 50


def project(gradient: Tensor, references: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """g' for g [P] and G [R, P], and whether they conflicted.

    v* = argmin ½vᵀ(GGᵀ + εI)v + (Gg)ᵀv with v ≥ margin, and g' = g + Gᵀv*. Trying all 2^R sets of
    free coordinates at once is exact, cannot fail to converge, and never waits for the host.
    """
    count, device = len(references), gradient.device
    agreement = (references @ gradient).double()
    quadratic = (references @ references.T).double() + RIDGE * torch.eye(count, device=device)
    linear = agreement + margin * quadratic.sum(dim=1)  # of the excess over the margin
    free = (
        torch.arange(2**count, device=device)[:, None] >> torch.arange(count, device=device)
    ) & 1
    systems = quadratic * free[:, None] * free[:, :, None] + torch.diag_embed(1 - free)
    excess = torch.linalg.solve_ex(systems, -linear * free).result
    cost = torch.where((excess >= 0).all(dim=1), excess @ linear, torch.inf)
    best = excess.index_select(0, cost.argmin()[None])[0]
    turned = gradient + (best + margin).float() @ references
    conflict = (agreement < 0).any()
    return torch.where(
        conflict, turned * (LONGEST / turned.norm()).clamp(max=1), gradient
    ), conflict
