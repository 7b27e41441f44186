"""One round of a method on the tiny model: as configured, and in float32 on the CPU."""

import copy
from pathlib import Path

import torch
from torch import Tensor

from fedduet.backbone.clip import Backbone
from fedduet.backbone.jobs import MixedPrecision
from fedduet.check.world import World, tiny_model
from fedduet.core.identity import UserCode
from fedduet.plugins.own_methods import import_method

BRIEF = {"rounds": 1, "lr": 1e-5}
"""A GPU draws other dropout masks than a CPU. Small steps keep that from counting as a fault."""


class Rehearsal(World):
    def __init__(
        self, folder: Path, device: torch.device, mixed_precision: MixedPrecision, compiled: bool
    ) -> None:
        super().__init__(folder, tiny_model())
        self._device, self._configured, self._plain = device, (mixed_precision, compiled), False
        self.precision = str(self.backbone(device).precision).removeprefix("torch.")
        self.tolerance = 0.01 if self.precision == "float32" else 0.1

    def backbone(self, device: str | torch.device = "cpu") -> Backbone:
        how = (False, False) if self._plain else self._configured
        return Backbone(copy.deepcopy(self.model), torch.device(device), *how)

    def gap(self, method: str, code: UserCode) -> float:
        """Between the two sets of test logits, as a share of their norm."""
        fields = import_method(method, code).Settings.model_fields
        settings = {name: value for name, value in BRIEF.items() if name in fields}

        def logits(plain: bool) -> Tensor:
            self._plain = plain
            trial = self.trial(
                method, (6, 6), 0, None, "cpu" if plain else self._device, **settings
            )
            return trial.learn().logits().cpu()

        exact, found = logits(True), logits(False)
        return float((found - exact).norm() / exact.norm().clamp_min(1e-12))
