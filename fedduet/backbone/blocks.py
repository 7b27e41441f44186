"""Running a tower's blocks with adapters and prompts attached from outside."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from open_clip.transformer import Attention, QuickGELU, ResidualAttentionBlock
from torch import Tensor, nn

from fedduet.backbone.casts import operand
from fedduet.core.errors import UserError, unknown

Prefix = tuple[Tensor, Tensor]
Step = Callable[..., tuple[Tensor | None, Tensor]]
Terms = Mapping[str, Callable[[Tensor], Tensor]]
"""By the name of a layer in a block: from its input to a term that is added to its output."""
PROJECTIONS = ("query", "key", "value", "out", "up", "down")
NORMS = {"norm1": "ln_1", "norm2": "ln_2"}
QUICK_GELU = 1.702


@dataclass(frozen=True)
class Attached:
    """What a method adds to a tower. Blocks count from 0."""

    beside: Callable[[int, Tensor, Tensor], Tensor] | None = None
    """(block, h [B, L, W], h at the readout token [B, W]) -> a term added beside the MLP."""
    tokens: Mapping[int, Tensor] = field(default_factory=dict)
    """Tokens [B, n, W] that join the image sequence at a block's input, and stay."""
    prefixes: Mapping[int, Prefix] = field(default_factory=dict)
    """Extra keys and values [B, n, W] for one image block's attention, already projected."""
    all_tokens: bool = False
    """`beside` reads other tokens than the readout, so the last block computes them too."""
    inside: Mapping[int, Terms] = field(default_factory=dict)
    """For each block, terms for its PROJECTIONS and NORMS. `tuning.Tuning` makes the usual ones."""

    def __post_init__(self) -> None:
        layers = (*PROJECTIONS, *NORMS)
        if wrong := {name for terms in self.inside.values() for name in terms} - set(layers):
            raise UserError(unknown("layer", min(wrong), layers))


NOTHING = Attached()


def is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Whether reading its weights is the same as calling it: no wrapper, hook or patch."""
    if type(module) is not kind or "forward" in vars(module):
        return False
    backward = module._backward_hooks or module._backward_pre_hooks
    return not (module._forward_hooks or module._forward_pre_hooks or backward)


def block_step(
    block: Any,
    x: Tensor,
    prefix: Prefix | None = None,
    ends: Tensor | None = None,
    last: bool = False,
    terms: Terms | None = None,
) -> tuple[Tensor | None, Tensor]:
    """x [B, L, W] -> h after the attention, and h + MLP(LN(h)).

    A module that is not the plain one is called as it stands. A whole block then gives no h.

    Texts come with `ends`, and attend causally. Nothing reads the other tokens after the `last`
    block, so that one returns the readout token alone, as [B, 1, W].
    """
    if not is_plain(block, ResidualAttentionBlock):
        if prefix or terms:
            raise UserError("a prefix or term cannot be attached to a hooked or wrapped block.")
        out = block(x, attn_mask=_causal_mask(x, ends))
        return None, _readout(out, ends) if last else out
    terms = terms or {}
    attended = _attend(block.attn, _call(block.ln_1, x, terms, "norm1"), prefix, ends, last, terms)
    h = (_readout(x, ends) if last else x) + block.ls_1(attended)
    return h, h + block.ls_2(_mlp(block.mlp, _call(block.ln_2, h, terms, "norm2"), terms))


@cache
def compiled_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """All blocks that are passed to `function` share its compiled graphs."""
    torch._dynamo.config.recompile_limit = 64  # towers × gradients × prefixes × a batch of one
    torch._functorch.config.donated_buffer = False  # FedKNOW goes backward through a graph twice
    # Random numbers stay those of the uncompiled code, so that results change by rounding alone.
    return torch.compile(function, dynamic=True, options={"fallback_random": True})


def run_blocks(
    blocks: Any,
    x: Tensor,
    attached: Attached,
    *,
    start: int = 0,
    ends: Tensor | None = None,
    step: Step = block_step,
) -> Tensor:
    """x [B, L, W] -> the readout token after the last block [B, W].

    A text is read at its position in `ends`, and an image at its class token.
    """
    for i in range(start, len(blocks)):
        if i in attached.tokens:
            # Attention ignores order, so appending equals prepending and leaves the class token.
            x = torch.cat([x, attached.tokens[i].to(x.dtype)], dim=1)
        last = i == len(blocks) - 1 and not attached.all_tokens
        h, x = step(blocks[i], x, attached.prefixes.get(i), ends, last, attached.inside.get(i))
        if attached.beside:
            if h is None:
                raise UserError(
                    "an adapter cannot be attached to a block that is hooked or wrapped."
                )
            x = x + attached.beside(i, h, (h if last else _readout(h, ends))[:, 0])
    return (_readout(x, ends) if attached.all_tokens else x)[:, 0]


def _causal_mask(x: Tensor, ends: Tensor | None) -> Tensor | None:
    return None if ends is None else x.new_full((x.shape[1],) * 2, -torch.inf).triu(1)


def _readout(x: Tensor, ends: Tensor | None) -> Tensor:
    return x[:, :1] if ends is None else x.take_along_dim(ends[:, None, None], dim=1)


def _plus(output: Tensor, x: Tensor, terms: Terms, name: str) -> Tensor:
    return output + terms[name](x).to(output.dtype) if name in terms else output


def _call(layer: Any, x: Tensor, terms: Terms, name: str) -> Tensor:
    return _plus(layer(x), x, terms, name)


def _attend(
    attention: Any, x: Tensor, prefix: Prefix | None, ends: Tensor | None, last: bool, terms: Terms
) -> Tensor:
    if not is_plain(attention, Attention):
        if prefix or terms.keys() & PROJECTIONS[:4]:
            raise UserError("a prefix or term cannot be attached to hooked or wrapped attention.")
        out = attention(x, attn_mask=_causal_mask(x, ends))
        return _readout(out, ends) if last else out
    q, k, v = _queries_keys_values(attention, x, ends, last, terms)
    if prefix:
        keys, values = (p.to(k.dtype).unflatten(-1, k.shape[2:]) for p in prefix)
        k, v = torch.cat([keys, k], dim=1), torch.cat([values, v], dim=1)
    visible = None
    if last and ends is not None:
        visible = (torch.arange(x.shape[1], device=x.device) <= ends[:, None])[:, None, None]
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    causal = ends is not None and not last
    if q.is_cpu:  # its 16-bit kernel is several times slower going backward over few tokens
        q, k, v = q.float(), k.float(), v.float()
    with torch.autocast("cpu", enabled=False):
        attended = F.scaled_dot_product_attention(q, k, v, visible, is_causal=causal)
    out, attended = attention.out_proj, attended.transpose(1, 2)
    if "out" in terms or not is_plain(out, nn.Linear):
        return _call(out, attended.flatten(2), terms, "out")
    rows = attended.reshape(-1, x.shape[-1])
    return torch.addmm(operand(out.bias), rows, operand(out.weight)).view(len(x), -1, x.shape[-1])


def _queries_keys_values(
    attention: Any, x: Tensor, ends: Tensor | None, last: bool, terms: Terms
) -> Sequence[Tensor]:
    """Each is [B, L, heads, W / heads]. In the `last` block only the readout token asks."""
    weight, bias, heads = attention.in_proj_weight, attention.in_proj_bias, attention.num_heads
    width = x.shape[-1]
    if not (last or terms):  # the usual case, in the fewest operators
        joined = torch.addmm(operand(bias), x.flatten(0, 1), operand(weight))
        return joined.view(len(x), -1, 3, heads, width // heads).unbind(2)
    asking = _readout(x, ends) if last else x
    q = _plus(F.linear(asking, weight[:width], bias[:width]), asking, terms, "query")
    k, v = F.linear(x, weight[width:], bias[width:]).chunk(2, dim=-1)
    k, v = _plus(k, x, terms, "key"), _plus(v, x, terms, "value")
    return [part.unflatten(-1, (heads, -1)) for part in (q, k, v)]


def _mlp(mlp: Any, x: Tensor, terms: Terms) -> Tensor:
    layers: dict[str, Any] = {"c_fc": nn.Linear, "gelu": QuickGELU, "c_proj": nn.Linear}
    whole = is_plain(mlp, nn.Sequential) and len(mlp) == len(layers)
    if "up" in terms or "down" in terms:
        if not whole:
            raise UserError("a term cannot be attached to a hooked or wrapped MLP.")
        return _call(mlp.c_proj, mlp.gelu(_call(mlp.c_fc, x, terms, "up")), terms, "down")
    if not (whole and all(is_plain(getattr(mlp, n, None), kind) for n, kind in layers.items())):
        return mlp(x)
    # z·σ(cz) = silu(cz) / c. With c folded into the two products, one pass over the widest tensor
    # replaces three, and the backward pass keeps one copy of it instead of two.
    up, down, c = mlp.c_fc, mlp.c_proj, QUICK_GELU
    hidden = torch.addmm(operand(up.bias), x.flatten(0, 1), operand(up.weight), beta=c, alpha=c)
    hidden = F.silu(hidden, inplace=not hidden.requires_grad)
    return torch.addmm(operand(down.bias), hidden, operand(down.weight), alpha=1 / c).view(x.shape)
