"""The parametric experts (§3.2): out = h + MLP(LN(h)) + shared(h) + Σ_e g_e · local_e(h)."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fedduet.backbone.blocks import compiled_once
from fedduet.methods.fedduet.settings import ClientSettings

LONG = 100
"""From so many tokens on, gathering a sequence's experts costs less than running all of them."""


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

    def read(self, token: Tensor) -> Tensor:
        """Detached, or the routing losses would bend the features in order to route them."""
        return F.layer_norm(token.detach().float(), token.shape[-1:])

    def forward(self, token: Tensor) -> tuple[Tensor, Routing]:
        """token [B, W] -> gates g [B, E]."""
        x = self.read(token)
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

    Neither way of running them loops over experts, or needs the host to know which were chosen.
    """

    def __init__(self, width: int, bottleneck: int, count: int, dropout: float) -> None:
        super().__init__()
        self.count, self.dropout = count, dropout
        self.down = nn.Linear(width, count * bottleneck)
        nn.init.zeros_(self.down.bias)
        self.up = nn.Parameter(torch.zeros(width, count * bottleneck))
        self.up_bias = nn.Parameter(torch.zeros(count, width))

    def forward(self, h: Tensor, gates: Tensor | None = None) -> Tensor:
        """h [B, L, W], gates [B, count] -> Σ_e g_e · adapter_e(h). A single one needs no gates."""
        hidden = self._activate(self.down(h.flatten(0, 1)))
        if gates is None:
            return torch.addmm(self.up_bias, hidden, self.up.T, alpha=self._rescaling).view(h.shape)
        gated = hidden.view(*h.shape[:2], self.count, -1) * gates[:, None, :, None]
        summed = (gated.view(hidden.shape) @ self.up.T).view(h.shape)
        return torch.add((gates @ self.up_bias)[:, None], summed, alpha=self._rescaling)

    def chosen(self, h: Tensor, gates: Tensor, k: int) -> Tensor:
        """The same sum, from a copy of each sequence's k experts. It pays for long sequences."""
        shares, index = gates.topk(k)
        down, up = (
            matrix.unflatten(0, (self.count, -1)) for matrix in (self.down.weight, self.up.T)
        )
        index = index.flatten()
        bias = self.down.bias.view(self.count, -1).index_select(0, index)

        def gathered(weights: Tensor) -> Tensor:
            return weights.index_select(0, index).view(len(h), -1, h.shape[-1])

        # The copies are made again for the backward pass, which is cheaper than keeping them.
        again = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
        hidden = again(lambda x: torch.baddbmm(bias.view(len(h), 1, -1), x, gathered(down).mT), h)
        gated = self._activate(hidden).unflatten(-1, (k, -1)) * shares[:, None, :, None]
        offset = (gates @ self.up_bias)[:, None]
        alpha = self._rescaling
        return again(
            lambda x: torch.baddbmm(offset, x, gathered(up), alpha=alpha), gated.flatten(2)
        )

    def _activate(self, hidden: Tensor) -> Tensor:
        """Dropping first lets the ReLU and the next product keep one tensor for both gradients."""
        if self.training and self.dropout:  # F.dropout's mask is several times slower on a CPU
            hidden = hidden * (torch.rand(hidden.shape, device=hidden.device) >= self.dropout)
        return hidden.relu()

    @property
    def _rescaling(self) -> float:
        """Dropout's. It is applied in a later product, where it costs no operator."""
        return 1 / (1 - self.dropout) if self.training else 1.0


def block_term(
    shared: Adapters, local: Adapters, router: Router, h: Tensor, token: Tensor
) -> tuple[Tensor, Routing]:
    """One block's adapters. As a function of them, it is compiled once for all blocks."""
    gates, routing = router(token)
    routed = local.chosen(h, gates, router.top_k) if h.shape[1] >= LONG else local(h, gates)
    return shared(h) + routed, routing


class TowerExperts(nn.Module):
    """A shared adapter, E local adapters and a router for each block of one tower."""

    def __init__(
        self,
        width: int,
        depth: int,
        bottleneck: int,
        settings: ClientSettings,
        router: type[Router] = Router,
        compiled: bool = False,
    ) -> None:
        super().__init__()
        experts, dropout, blocks = settings.experts, settings.adapter_dropout, range(depth)
        self.scale = settings.adapter_scale
        self._term: Any = compiled_once(block_term) if compiled else block_term
        self.shared = nn.ModuleList(
            Adapters(width, bottleneck * experts, 1, dropout) for _ in blocks
        )
        self.local = nn.ModuleList(Adapters(width, bottleneck, experts, dropout) for _ in blocks)
        self.router = nn.ModuleList(router(width, experts, settings.top_k) for _ in blocks)

    def forward(self, routings: list[Routing], block: int, h: Tensor, token: Tensor) -> Tensor:
        """The term beside a block's MLP. The block's routing is appended to `routings`."""
        shared, local, router = self.shared[block], self.local[block], self.router[block]
        term, routing = self._term(shared, local, router, h, token)
        routings.append(routing)
        return self.scale * term
