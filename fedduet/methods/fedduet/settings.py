"""Fed-Duet's settings, with the paper's symbols."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from fedduet.federation.settings import AsBefore, BelowOne, Between, Share, TrainSettings

SEARCH = {"lr": Between(1e-5, 1e-2), "semantic_lr": Between(1e-5, 3e-3)}


class ClientSettings(TrainSettings):
    """What a client reads. `lr` is the rate of the adapters and routers."""

    warmup_steps: NonNegativeInt | None = 30
    clip_norm: PositiveFloat | None = 1
    semantic_lr: PositiveFloat | None = None
    """The rate of the local prompt and the fusion. None: `lr`."""
    pathways: Literal["both", "parametric", "semantic"] = "both"
    order: Literal["parametric_first", "semantic_first", "joint"] = "parametric_first"
    switch: Share = 0.5
    """The share of a task's rounds in the first stage, rounded down, and one at least."""

    experts: int = Field(8, gt=0, le=256)
    """E."""
    top_k: PositiveInt = 2
    bottleneck: PositiveInt | None = None
    """Of one local adapter. None: a twelfth of the image tower's width, so 64 on ViT-B."""
    adapter_dropout: BelowOne = 0.4
    adapter_scale: PositiveFloat = 0.3

    balance_weight: NonNegativeFloat = 1
    """α."""
    cross_modal_weight: NonNegativeFloat = 10
    """η."""
    stability_weight: NonNegativeFloat = 0.1
    """γ."""
    temperature: PositiveFloat = 0.1
    """τ."""
    history_decay: Share = 0.9

    random_context: PositiveInt | None = None
    """Start the local prompt as so many N(0, 0.02²) vectors. None: as "a photo of a"."""
    pool_size: int = Field(64, gt=0, le=1000)
    """K. The anchors cluster 1,000 class names."""
    pool_start: Literal["kmeans", "normal", "uniform"] = "kmeans"
    dispatched: PositiveInt = 8
    local_weight: Share = 0.5
    """λ."""
    heads: PositiveInt = 8
    sharpness: PositiveFloat = 10
    test_logits: Literal["fused", "local"] = "fused"

    paper_optimiser: ClassVar[Mapping[str, Any]] = {}  # the defaults are the paper's

    @model_validator(mode="after")
    def enough_to_choose_from(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"top_k ({self.top_k}) exceeds experts ({self.experts})")
        if self.dispatched > self.pool_size:
            raise ValueError(f"dispatched ({self.dispatched}) exceeds pool_size ({self.pool_size})")
        return self

    def anchor_count(self) -> int | None:
        used = self.pool_start == "kmeans" and self.pathways != "parametric"
        return self.pool_size if used else None

    def stage(self, round_: int) -> tuple[bool, bool]:
        """Whether a round (from 0) trains the parametric experts, and the semantic ones."""
        if self.pathways != "both":
            return self.pathways == "parametric", self.pathways == "semantic"
        if self.order == "joint":
            return True, True
        first = round_ < max(1, int(self.switch * self.rounds + 1e-9))
        parametric = first == (self.order == "parametric_first")
        return parametric, not parametric


class Settings(ClientSettings):
    share_routers: bool = True
    """Algorithm 2 uploads the shared adapter alone; the authors' code averages the routers too."""
    dispatch: Literal["gate", "random"] = "gate"
    gate_lr: PositiveFloat = 1e-3
    summary_noise: NonNegativeFloat = 0
    """σ of Eq. 20. This is noise, with no formal privacy guarantee."""
    renew_pool: bool = False
    """Start pool and gate again in each task."""
    keep_private: bool = True
    """False resets clients to the global model each round, and averages prompt and fusion at the
    end of a task."""
    as_released: Annotated[bool, AsBefore(False)] = False
    """Route, fuse and step as the authors' code does: see released.py."""


RELEASED = {
    "as_released": True,
    "random_crop": True,
    "optimiser": "adamw",
    "lr": 3e-4,
    "semantic_lr": None,
    "weight_decay": 0.01,
    "balance_weight": 0,
    "cross_modal_weight": 0,
    "stability_weight": 0,
    "random_context": 16,
    "pool_start": "normal",
    "renew_pool": True,
    "keep_private": False,
    "test_logits": "local",
}
