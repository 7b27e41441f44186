"""Powder (Piao et al., "Federated Continual Learning via Prompt-based Dual Knowledge Transfer",
ICML 2024): each client owns one slot of visual prompt components per task. Slots are never
averaged; they are mixed by how alike their tasks are.

Departures: CLIP's image tower and text classifier replace an ImageNet ViT and its linear heads.
Without a task id at test time, all slots are used, as the authors' code does without a client
id. A negative cosine between signatures counts as 0, where the even power would make it positive.
"""

from fedduet.federation.settings import About, Between
from fedduet.methods.powder.method import Powder, Settings

__all__ = ["ABOUT", "METHOD", "Settings"]

ABOUT = About(
    "Powder",
    features=True,
    open_vocabulary=True,
    runs_tower=True,
    search={"lr": Between(1e-5, 3e-2), "distillation_weight": Between(0.1, 10.0)},
)
METHOD = Powder
