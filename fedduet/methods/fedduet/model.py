"""A client's model (§3.2, §6.4.1): the frozen backbone with both expert pathways attached."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedduet.backbone.blocks import NOTHING, Attached
from fedduet.backbone.clip import PHOTO, Backbone, Names
from fedduet.methods._attention import ExpertAttention
from fedduet.methods.fedduet.adapters import Router, Routing, TowerExperts
from fedduet.methods.fedduet.settings import ClientSettings


class Encoded(NamedTuple):
    features: Tensor
    """Unit vectors [B, D]."""
    routings: list[Routing]
    """One per block; none without the parametric pathway."""

    def routing(self) -> Routing:
        """All blocks' routings, stacked."""
        return Routing(*map(torch.stack, zip(*self.routings, strict=True)))


class SemanticExperts(nn.Module):
    """The private local prompt, and the cross-attention over dispatched prompts."""

    def __init__(self, backbone: Backbone, settings: ClientSettings) -> None:
        super().__init__()
        if settings.random_context:
            context = 0.02 * torch.randn(settings.random_context, backbone.text_width)
        else:
            context = backbone.words(PHOTO)
        self.context = nn.Parameter(context)
        self.fusion = ExpertAttention(
            backbone.embed_dim, settings.heads, settings.sharpness, identity=True
        )


class DuetModel(nn.Module):
    """Its parameters are `towers.TOWER.{shared,local,router}.…` and `semantic.…`."""

    router: type[Router] = Router

    def __init__(self, backbone: Backbone, settings: ClientSettings) -> None:
        super().__init__()
        self.backbone, self.local_weight = backbone, settings.local_weight
        self.towers = nn.ModuleDict()
        if settings.pathways != "semantic":
            bottleneck = settings.bottleneck or max(1, backbone.image_width // 12)
            for tower, width, depth in (
                ("image", backbone.image_width, backbone.image_depth),
                ("text", backbone.text_width, backbone.text_depth),
            ):
                self.towers[tower] = TowerExperts(
                    width, depth, bottleneck, settings, self.router, backbone.is_compiled
                )
        semantic = settings.pathways != "parametric"
        self.semantic = SemanticExperts(backbone, settings) if semantic else None

    def image(self, pixels: Tensor) -> Encoded:
        routings: list[Routing] = []
        features = self.backbone.image(pixels, self._attached("image", routings))
        return Encoded(F.normalize(features, dim=-1), routings)

    def text(self, names: Names, context: Tensor | None = None) -> Encoded:
        """The class texts under `context`; by default under the local prompt."""
        if context is None:
            context = self.semantic.context if self.semantic else self.backbone.words(PHOTO)
        routings: list[Routing] = []
        features = self.backbone.text(context, names, self._attached("text", routings))
        return Encoded(F.normalize(features, dim=-1), routings)

    @torch.no_grad()
    def dispatched(self, names: Names, prompts: Tensor | None) -> Tensor | None:
        """Z_s: the constant text features [J, K, D] of prompts [J, n, W]."""
        if prompts is None:
            return None
        copies = Names(names.ids.repeat(len(prompts), 1), names.ends.repeat(len(prompts)))
        contexts = prompts.to(self.backbone.device).repeat_interleave(len(names.ids), dim=0)
        return self.text(copies, contexts).features.unflatten(0, (len(prompts), -1))

    def logits(self, image: Tensor, text: Tensor, dispatched: Tensor | None) -> Tensor:
        """Eqs. 17–19 (and so Eq. 2) on unit features. With one key, Eq. 17's attention is moot."""
        local = self.backbone.scale * image @ text.T
        if dispatched is None or self.semantic is None:
            return local
        attended = F.normalize(self.semantic.fusion(image, dispatched), dim=-1)
        shared = self.backbone.scale * torch.einsum("bd,bkd->bk", image, attended)
        return self.local_weight * local + (1 - self.local_weight) * shared

    def _attached(self, tower: str, routings: list[Routing]) -> Attached:
        return Attached(beside=partial(self.towers[tower], routings)) if self.towers else NOTHING
