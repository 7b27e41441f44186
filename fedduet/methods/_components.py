"""Visual prompts as weighted sums of components, as Fed-CPrompt and Powder make them.

A set of M components for L image blocks is `prompt` [L, M, tokens, W], `key` and `mask` [L, M, W].
"""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fedduet.backbone.clip import Backbone
from fedduet.federation.state import Message, State

PARTS = ("prompt", "key", "mask")


def prompted_blocks(backbone: Backbone, of_twelve: Iterable[int]) -> list[int]:
    return sorted({backbone.image_block(block) for block in of_twelve})


def new_components(
    blocks: int, count: int, tokens: int, width: int, earlier: Sequence[Message] = ()
) -> State:
    """Gaussian rows, orthonormal to each other and to the `earlier` sets' while there is room."""
    shapes = {"prompt": (tokens, width), "key": (width,), "mask": (width,)}
    new = {}
    for part, shape in shapes.items():
        drawn = torch.randn(blocks, count, *shape)
        rows = torch.cat([*(old[part] for old in earlier), drawn], dim=1).flatten(2)
        room = rows.shape[2]
        orthonormal = torch.linalg.qr(rows[:, :room].mT).Q.mT
        rows = torch.cat([orthonormal, F.normalize(rows[:, room:], dim=-1)], dim=1)
        new[part] = (
            rows[:, -count:].reshape(drawn.shape).clone(memory_format=torch.contiguous_format)
        )
    return new


def joined(sets: Sequence[Message]) -> State:
    return {part: torch.cat([each[part] for each in sets], dim=1) for part in PARTS}


def affinity(query: Tensor, key: Tensor, mask: Tensor) -> Tensor:
    """α = cos(q ⊙ A, K) for queries [B, W]: [L, B, M], with no [B, M, W] tensor in between."""
    dots = query @ (mask * F.normalize(key, dim=-1)).mT
    return dots * (query.square() @ mask.square().mT).clamp(min=1e-24).rsqrt()


def weighted_prompts(weights: Tensor, prompt: Tensor) -> Tensor:
    """Σ_m α_m P_m: [L, B, tokens, W]."""
    return torch.einsum("lbm,lmtw->lbtw", weights, prompt)


def cosine_by_epoch(steps_per_epoch: int, epochs: int, delay: int = 0) -> Callable[[int], float]:
    """For `fit`: a rate that falls after each epoch, to almost zero in the last of `epochs`."""

    def rate(step: int) -> float:
        falls = max(0, step // steps_per_epoch - delay)
        return math.cos(0.99 * math.pi / 2 * min(1, falls / max(1, epochs - 1)))

    return rate
