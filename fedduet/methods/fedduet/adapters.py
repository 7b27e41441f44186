"""The parametric experts (§3.2): out = h + MLP(LN(h)) + shared(h) + Σ_e g_e · local_e(h)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedduet.methods.fedduet.settings import ClientSettings


class Routing(NamedTuple):
    """Both are [..., B, E]."""

    distribution: Tensor
    """The softmax over all E noise-free logits."""
    chosen: Tensor
    """1 for each of a sequence's k experts, else 0."""


class Router(nn.Module):
    """Picks k experts per sequence, from its class token or end token."""

    def __init__(self, width: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.weight = nn.Parameter(0.001 * torch.randn(experts, width))  # zeros would tie
        self.noise = nn.Parameter(torch.zeros(experts, width))

    def forward(self, token: Tensor) -> tuple[Tensor, Routing]:
        """token [B, W] -> gates g [B, E]."""
        # Detached, or the routing losses would bend the features in order to route them.
        x = F.layer_norm(token.detach().float(), token.shape[-1:])
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            logits = clean = F.linear(x, self.weight)
            if self.training:
                scale = F.softplus(F.linear(x, self.noise)) + 0.01
                logits = clean + scale * torch.randn_like(clean)
        kept, index = logits.topk(self.top_k)
        zeros = torch.zeros_like(logits)
        gates = zeros.scatter(1, index, kept.softmax(dim=-1))
        return gates, Routing(clean.softmax(dim=-1), zeros.scatter(1, index, 1.0))


class Adapters(nn.Module):
    """`count` adapters (down, ReLU, dropout, up), side by side in two matrices.

    Running all of them and gating the result is a small share of a block's work, and needs
    neither a loop over experts nor the host to know which were chosen.
    """

    def __init__(self, width: int, bottleneck: int, count: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.down = nn.Linear(width, count * bottleneck)
        nn.init.zeros_(self.down.bias)
        self.up = nn.Parameter(torch.zeros(width, count * bottleneck))
        self.up_bias = nn.Parameter(torch.zeros(count, width))

    def forward(self, h: Tensor, gates: Tensor | None = None) -> Tensor:
        """h [B, L, W], gates [B, count] -> Σ_e g_e · adapter_e(h). A single one needs no gates."""
        hidden = self.down(h).relu()
        if self.training and self.dropout:  # F.dropout's mask is several times slower on a CPU
            kept = torch.rand(hidden.shape, device=h.device) >= self.dropout
            hidden = hidden * kept / (1 - self.dropout)
        if gates is None:
            return F.linear(hidden, self.up, self.up_bias[0])
        hidden = hidden.unflatten(-1, (gates.shape[1], -1)) * gates[:, None, :, None]
        return F.linear(hidden.flatten(2), self.up) + (gates @ self.up_bias)[:, None]


class TowerExperts(nn.Module):
    """A shared adapter, E local adapters and a router for each block of one tower."""

    def __init__(self, width: int, depth: int, bottleneck: int, settings: ClientSettings) -> None:
        super().__init__()
        experts, dropout, blocks = settings.experts, settings.adapter_dropout, range(depth)
        self.scale = settings.adapter_scale
        self.shared = nn.ModuleList(
            Adapters(width, bottleneck * experts, 1, dropout) for _ in blocks
        )
        self.local = nn.ModuleList(Adapters(width, bottleneck, experts, dropout) for _ in blocks)
        self.router = nn.ModuleList(Router(width, experts, settings.top_k) for _ in blocks)

    def forward(self, routings: list[Routing], block: int, h: Tensor, token: Tensor) -> Tensor:
        """The term beside a block's MLP. The block's routing is appended to `routings`."""
        gates, routing = self.router[block](token)
        routings.append(routing)
        return self.scale * (self.shared[block](h) + self.local[block](h, gates))
