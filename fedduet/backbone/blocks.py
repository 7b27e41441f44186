"""Running a tower's blocks with adapters and prompts attached from outside."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Attached:
    """What a method adds to a tower. Blocks count from 0."""

    beside: Callable[[int, Tensor, Tensor], Tensor] | None = None
    """(block, h [B, L, W], h at the readout token [B, W]) -> a term added beside the MLP."""
    tokens: Mapping[int, Tensor] = field(default_factory=dict)
    """Tokens [B, n, W] that join the image sequence at a block's input, and stay."""
    prefixes: Mapping[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Extra keys and values [B, n, W] for one image block's attention, already projected."""


NOTHING = Attached()


def run_blocks(
    blocks: Any,
    x: Tensor,
    attached: Attached,
    *,
    start: int = 0,
    ends: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """x [B, L, W] -> the readout token after the last block [B, W].

    A text is read at its position in `ends`, and an image at its class token.
    """

    def readout(h: Tensor) -> Tensor:
        return h[:, 0] if ends is None else h.take_along_dim(ends[:, None, None], dim=1)[:, 0]

    for i in range(start, len(blocks)):
        block = blocks[i]
        if i in attached.tokens:
            # Attention ignores order, so appending equals prepending and leaves the class token.
            x = torch.cat([x, attached.tokens[i].to(x.dtype)], dim=1)
        if i in attached.prefixes:
            attended = _attend_with_prefix(block.attn, block.ln_1(x), *attached.prefixes[i])
        else:
            attended = block.attention(block.ln_1(x), attn_mask=mask)
        h = x + block.ls_1(attended)
        if last := i == len(blocks) - 1:
            h = readout(h)[:, None]  # nothing reads the other tokens again
        x = h + block.ls_2(block.mlp(block.ln_2(h)))
        if attached.beside:
            x = x + attached.beside(i, h, h[:, 0] if last else readout(h))
    return x[:, 0]


def _attend_with_prefix(attention: Any, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    q, k, v = F.linear(x, attention.in_proj_weight, attention.in_proj_bias).chunk(3, dim=-1)
    k, v = torch.cat([keys.to(k.dtype), k], dim=1), torch.cat([values.to(v.dtype), v], dim=1)
    q, k, v = (t.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for t in (q, k, v))
    return attention.out_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
