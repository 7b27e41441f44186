"""AdamW as it acts where each local adapter is a module of its own.

There, an adapter that no sequence of a batch chose has no gradient. It then takes no step, has no
decay, and keeps its moments and its count of steps. Here all lie in one matrix, so masks do that.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fedduet.federation.settings import TrainSettings


class SparseAdamW(torch.optim.AdamW):
    def __init__(
        self, groups: list[dict[str, Any]], towers: Iterable[Any], settings: TrainSettings
    ) -> None:
        rates = settings.lr, settings.betas, settings.eps, settings.weight_decay
        super().__init__(groups, *rates, fused=True)
        self._towers = [tower.local for tower in towers]
        self._moments: dict[tuple[int, str], tuple[Any, Any, Any]] = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for number, blocks in enumerate(self._towers):
            used = torch.stack([block.up_bias.grad for block in blocks]).any(dim=-1)  # [blocks, E]
            if (overflow := getattr(self, "found_inf", None)) is not None:  # from a GradScaler
                used = used & (overflow == 0)
            units = used.repeat_interleave(blocks[0].down.out_features // used.shape[1], dim=1)
            masks = {
                "down.weight": units[:, :, None],
                "down.bias": units,
                "up": units[:, None],
                "up_bias": used[:, :, None],
            }
            for name, mask in masks.items():
                self._update((number, name), [block.get_parameter(name) for block in blocks], mask)
        super().step()

    def _update(self, key: tuple[int, str], parameters: list[Any], used: Tensor) -> None:
        group = self.param_groups[0]
        (beta1, beta2), lr = group["betas"], group["lr"]
        weights, grad = torch.stack(parameters), torch.stack([p.grad for p in parameters])
        steps, mean, square = self._moments.get(key, (0.0, 0.0, 0.0))
        steps = steps + used.double()
        mean = torch.where(used, beta1 * mean + (1 - beta1) * grad, mean)
        square = torch.where(used, beta2 * square + (1 - beta2) * grad.square(), square)
        self._moments[key] = steps, mean, square
        first, second = ((1 - beta**steps).float() for beta in (beta1, beta2))
        move = mean / first / ((square / second).sqrt() + group["eps"])
        moved = torch.where(used, (1 - lr * group["weight_decay"]) * weights - lr * move, weights)
        for parameter, value in zip(parameters, moved, strict=True):
            parameter.copy_(value)
            parameter.grad = None
