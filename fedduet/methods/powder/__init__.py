"""Powder (Piao et al., "Federated Continual Learning via Prompt-based Dual Knowledge Transfer",
ICML 2024): each client owns one slot of visual prompt components per task. Slots are never
averaged; they are mixed by how alike their tasks are.

It follows the published recipe of piaohongming/Powder. Departures:
- CLIP's image tower replaces an ImageNet ViT, and a slot's head starts as CLIP's text classifier.
- That recipe names the task at test time. Without a task id, all slots are used, as its code does
  without a client id, and a class's row is the mean over the slots that have one. Its code also has
  a mode that guesses the task with a second pool of prompts. The recipe does not use it, and it
  knows only the tasks of one client.
- All clients move on to each new task. There a random half of them does.
- A task has the protocol's rounds, of one epoch without crops or flips. There it has three, of ten
  epochs with both. The rate falls from epoch to epoch, so it is constant unless `epochs` is raised.
- A negative cosine between signatures counts as 0, where the even power would make it positive.
- All slots are compared alike. That code has a rule of its own for slots 10 to 14.
"""

from fedduet.federation.settings import About, Between
from fedduet.methods.powder.method import Powder, Settings

__all__ = ["ABOUT", "METHOD", "Settings"]

ABOUT = About(
    "Powder",
    features=True,
    runs_tower=True,
    search={"lr": Between(1e-5, 3e-2), "distillation_weight": Between(0.1, 10.0)},
)
METHOD = Powder
