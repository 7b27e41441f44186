"""Low-rank updates, norms and biases for a tower, kept beside the backbone and never in it."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedduet.backbone.blocks import NORMS, PROJECTIONS, Attached
from fedduet.backbone.clip import Backbone
from fedduet.core.errors import UserError, unknown

Tower = Literal["image", "text"]


def layer_sizes(backbone: Backbone, tower: Tower) -> dict[str, tuple[int, int]]:
    """The widths of the input and the output of each projection in one of the tower's blocks."""
    hidden, width = _blocks(backbone, tower)[0].mlp.c_fc.weight.shape
    square = dict.fromkeys(PROJECTIONS, (width, width))
    return square | {"up": (width, hidden), "down": (hidden, width)}


class Tuning(nn.Module):
    """Trainable changes to one tower, which start at zero: `backbone.image(pixels, it.attached)`.

    The projections in `low_rank` get W + (alpha / rank)·BA, as in LoRA (Hu et al., 2022). `biases`
    frees the bias of every projection, and `norms` the gain and bias of both LayerNorms.
    Parameters are called `BLOCK.LAYER.{A,B,gain,bias}`.
    """

    def __init__(
        self,
        backbone: Backbone,
        tower: Tower,
        low_rank: Iterable[str] = (),
        rank: int = 4,
        alpha: float | None = None,
        *,
        norms: bool = False,
        biases: bool = False,
        blocks: Iterable[int] | None = None,
    ) -> None:
        super().__init__()
        self.tower = tower
        sizes, frozen = layer_sizes(backbone, tower), _blocks(backbone, tower)
        low_rank = [low_rank] if isinstance(low_rank, str) else list(low_rank)
        if wrong := [name for name in low_rank if name not in sizes]:
            raise UserError(unknown("projection", wrong[0], sizes))
        scale = 1 if alpha is None else alpha / rank
        for number in range(len(frozen)) if blocks is None else blocks:
            if number not in range(len(frozen)):
                raise UserError(
                    f"the {tower} tower has blocks 0 to {len(frozen) - 1}, not {number}."
                )
            terms = nn.ModuleDict()
            for name in (name for name in sizes if biases or name in low_rank):
                terms[name] = Update(*sizes[name], rank if name in low_rank else 0, scale, biases)
            for name, attribute in NORMS.items() if norms else ():
                terms[name] = NormUpdate(getattr(frozen[number], attribute))
            self.add_module(str(number), terms)
        self.to(backbone.device)

    @property
    def attached(self) -> Attached:
        children: Any = self.named_children()
        return Attached(inside={int(number): dict(terms) for number, terms in children})

    @torch.no_grad()
    def add_to(self, model: Any) -> None:
        """Write the changes into the weights of a copy of the backbone's model."""
        tower = model.visual if self.tower == "image" else model
        for number, terms in self.attached.inside.items():
            block = tower.transformer.resblocks[number]
            for name, term in terms.items():
                weight, bias = _weights(block, name)
                if isinstance(term, NormUpdate):
                    weight += term.gain
                elif isinstance(term, Update) and term.rank:
                    weight += term.scale * term.B @ term.A
                if isinstance(term, Update | NormUpdate) and term.bias is not None:
                    bias += term.bias


def _weights(block: Any, name: str) -> tuple[Tensor, Tensor]:
    """A layer's weight and bias. Query, key and value are the thirds of one projection."""
    if name in PROJECTIONS[:3]:
        third, joint = PROJECTIONS.index(name), block.attn
        return joint.in_proj_weight.chunk(3)[third], joint.in_proj_bias.chunk(3)[third]
    paths = {"out": "attn.out_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"} | NORMS
    layer = block.get_submodule(paths[name])
    return layer.weight, layer.bias


class Update(nn.Module):
    """x -> scale·BAx + bias. A rank of 0 leaves the bias alone."""

    def __init__(self, inputs: int, outputs: int, rank: int, scale: float, bias: bool) -> None:
        super().__init__()
        self.rank, self.scale = rank, scale
        if rank:
            self.A = nn.Parameter(torch.empty(rank, inputs).uniform_(-1, 1) / inputs**0.5)
            self.B = nn.Parameter(torch.zeros(outputs, rank))
        self.bias: Any = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if not self.rank:
            return self.bias
        return F.linear(self.scale * F.linear(x, self.A), self.B, self.bias)


class NormUpdate(nn.Module):
    """A LayerNorm is linear in its gain and bias, so their changes are one more LayerNorm."""

    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.eps = norm.eps
        self.gain, self.bias = (nn.Parameter(torch.zeros(norm.normalized_shape)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.gain.shape, self.gain, self.bias, self.eps)


def _blocks(backbone: Backbone, tower: Tower) -> Any:
    towers = {"image": backbone.model.visual, "text": backbone.model}
    if tower not in towers:
        raise UserError(unknown("tower", tower, towers))
    return towers[tower].transformer.resblocks
