"""An image feature attending over each class's expert text features (Fed-Duet, pFedMoAP)."""

import torch
from torch import Tensor, nn

from fedduet.core.errors import UserError


class ExpertAttention(nn.Module):
    """Multi-head attention whose scores are dot products times `sharpness`, not divided by √d."""

    def __init__(self, width: int, heads: int, sharpness: float, *, identity: bool) -> None:
        super().__init__()
        if width % heads:
            raise UserError(f"attention of width {width} cannot have {heads} heads: set `heads`.")
        self.heads, self.sharpness = heads, sharpness
        layers = [nn.Linear(width, width, bias=not identity) for _ in range(4)]
        self.query, self.key, self.value, self.output = layers
        for layer in layers if identity else ():
            nn.init.eye_(layer.weight)

    def forward(self, image: Tensor, experts: Tensor) -> Tensor:
        """image [B, D], experts [J, K, D] -> one result per image and class, [B, K, D]."""
        q, k, v = (
            x.unflatten(-1, (self.heads, -1))
            for x in (self.query(image), self.key(experts), self.value(experts))
        )
        weights = (self.sharpness * torch.einsum("bhd,jkhd->bkhj", q, k)).softmax(dim=-1)
        return self.output(torch.einsum("bkhj,jkhd->bkhd", weights, v).flatten(2))
