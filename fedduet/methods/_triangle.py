"""A symmetric matrix on the wire: its upper triangle in whole numbers, and a scale for each row."""

import torch
from torch import Tensor

from fedduet.federation.state import Message, State


def pack(matrix: Tensor, kind: torch.dtype) -> State:
    """No entry is larger than the geometric mean of its row's and its column's largest."""
    scale = matrix.abs().amax(dim=1).sqrt().float().clamp_min(1e-12)
    levels, unit = torch.iinfo(kind).max, scale.double()
    upper = (matrix / unit / unit[:, None])[_upper(len(matrix))]
    return {"triangle": (levels * upper).round().clamp(-levels, levels).to(kind), "scale": scale}


def unpack(message: Message) -> Tensor:
    triangle, unit = message["triangle"], message["scale"].double()
    upper = unit.new_zeros(len(unit), len(unit))
    upper.masked_scatter_(_upper(len(unit)), triangle.double() / torch.iinfo(triangle.dtype).max)
    return (upper + upper.triu(1).T) * unit * unit[:, None]


def _upper(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu()
