"""A second device on a machine that has none: CPU tensors that are marked, and must not mix."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

ELSEWHERE = torch.device("cpu", 1)
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}


class Elsewhere(TorchFunctionMode):
    """Enforces CUDA's rules: only copies, host scalars and host indices cross devices."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._storages

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        given = tree_leaves([args, kwargs])
        tensors = [x for x in given if isinstance(x, Tensor)]
        there = any(map(self.holds, tensors))
        if function == Tensor.device.__get__ and there:
            return ELSEWHERE
        if name in ("numpy", "__array__") and there and not kwargs.get("force"):
            raise TypeError("a tensor on the device cannot become an array")

        named = [torch.device(x) for x in given if isinstance(x, torch.device) or _is_cpu(x)]
        if name == "cpu" or named or (name == "to" and len(tensors) == 2):
            result, wanted = function(*args, **kwargs), ELSEWHERE in named
            if name == "to" and len(tensors) == 2:
                wanted = self.holds(tensors[1])
            if isinstance(result, Tensor) and self.holds(result) != wanted:
                result = self._mark(result.clone()) if wanted else result.clone()
            return result

        stray = [x for x in tensors if x.ndim and not self.holds(x)]
        if name in ("__getitem__", "__setitem__") and self.holds(args[0]):
            stray = [x for x in stray if x.is_floating_point()]
        if there and stray and name not in MAY_MIX:
            raise RuntimeError(f"{name} mixes the device with a host tensor of {stray[0].shape}")
        result = function(*args, **kwargs)
        return self._mark(result) if there and name not in MAY_MIX else result

    def _mark(self, result: Any) -> Any:
        self._storages.update(
            x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)
        )
        return result


def _is_cpu(value: object) -> bool:
    return isinstance(value, str) and value == "cpu"
