"""Fed-Duet's losses. Routing distributions are [layers, batch, experts]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedduet.methods.fedduet.adapters import Routing

TINY = 1e-9


def load_balance(routing: Routing) -> Tensor:
    """Eq. 16 without α, which Eq. 3 applies: N Σ_i f_i P_i for each layer. 1 when balanced."""
    fraction = F.normalize(routing.chosen.mean(dim=1), p=1, dim=-1)
    return fraction.shape[-1] * (fraction * routing.distribution.mean(dim=1)).sum(dim=-1)


def cross_modal(image: Tensor, text: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Eq. 4, as a mean over layers. `text` has one row per class.

    S_ij is the cosine between the routing of image i and of the text of label y_j. All pairs with
    equal labels are positives. Towers of unequal depth are paired by relative depth.
    """
    depth = max(len(image), len(text))
    layers = torch.arange(depth, device=image.device)
    image, text = (F.normalize(x[layers * len(x) // depth], dim=-1) for x in (image, text))
    scores = image @ text[:, labels].mT / temperature
    positives = F.normalize((labels[:, None] == labels).float(), p=1, dim=-1)
    both_ways = (scores.log_softmax(dim=-1) + scores.mT.log_softmax(dim=-1)) / 2
    return -(positives * both_ways).sum(dim=-1).mean()


def stability(current: Tensor, history: Tensor) -> Tensor:
    """Eq. 5: KL(current ‖ history) between [layers, experts] policies, as a mean over layers."""
    return (current * ((current + TINY).log() - (history + TINY).log())).sum(dim=-1).mean()


def gate_loss(logits: Tensor, dispatched: Tensor, client_losses: Tensor) -> Tensor:
    """Eq. 1 for logits [C, K] and dispatched indices [C, n], with weights of mean 1."""
    weights = 1 / (client_losses + 1e-6)
    targets = torch.zeros_like(logits).scatter(1, dispatched, 1.0)
    errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(dim=1)
    return (weights / weights.mean() * errors).sum()
