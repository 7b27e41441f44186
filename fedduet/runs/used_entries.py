"""Finding out which entries of a state and a download a predictor computes with."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class UsedEntries(TorchFunctionMode):
    """Within a `with` block, `names` gathers those of the `entries` that torch is asked to use.

    Looking through a dictionary is no use, and neither is moving an entry to a device.
    Entries must not share their memory.
    """

    def __init__(self, entries: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = {name for name, value in entries.items() if not value.numel()}
        self._watched = {_address(value): (name, value) for name, value in entries.items()}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, Tensor)]
        names = [self._watched[at][0] for at in map(_address, tensors) if at in self._watched]
        if function is Tensor.to and names and len(tensors) == 1:
            self._watched[_address(result)] = names[0], result
        else:
            self.names.update(names)
        return result


def _address(tensor: Tensor) -> int:
    """Views of a tensor, and parameters that are made from it, have its address."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
