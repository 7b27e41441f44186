"""The linear head of Fed-CPrompt and Powder, on the image tower's class token.

The originals start it at random, on an ImageNet ViT. Here it starts as CLIP's text classifier,
which is what CLIP adds to these methods. States hold what has been learned on top of that start.
"""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fedduet.data.stream import Classes
from fedduet.federation.method import Method, Prediction
from fedduet.federation.settings import TrainSettings
from fedduet.federation.state import Message, State

S = TypeVar("S", bound=TrainSettings)
Head = Callable[[Tensor], Prediction]
"""From class tokens [B, W]."""


class WithHead(Method[S]):
    def unlearned_head(self, classes: int) -> State:
        weight = torch.zeros(classes, self.backbone.image_width)
        return {"weight": weight, "bias": torch.zeros(classes)}

    @cached_property
    @torch.no_grad()
    def feature_length(self) -> Tensor:
        """That of a blank image's feature. It stands for any image's, which CLIP divides by."""
        blank = torch.zeros(1, 3, *self.backbone.model.visual.image_size, device=self.device)
        with self.backbone.float32():
            return self.backbone.image(blank).norm()

    def first_weights(self, text: Tensor) -> Tensor:
        """[K, W], which rank the classes as CLIP does with these text features."""
        on_tokens = F.normalize(text, dim=-1) @ self.backbone.model.visual.proj.T
        return self.backbone.scale / self.feature_length * on_tokens

    def head(self, learned: Message, classes: Classes) -> Head:
        """`learned` has a `weight` and a `bias` for each class, on the device."""
        backbone, text = self.backbone, self.template(classes)
        first = self.first_weights(text)

        def classify(z: Tensor) -> Prediction:
            image = backbone.project(z)
            if "bias" in learned:
                logits = F.linear(z, first + learned["weight"], learned["bias"])
            else:  # a saved model of version 1 or 2 has its head on the unit feature
                weights = F.normalize(text, dim=-1) + learned.get("on_text", 0)
                logits = backbone.scale * F.normalize(image, dim=-1) @ weights.T
            return Prediction(logits, image, text)

        return classify
