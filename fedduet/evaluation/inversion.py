"""Optimising a picture until its feature points the way of a summary (§6.4.2).

The summary comes from the untrained towers, which the attacker knows exactly. That is its best
case: later summaries also pass through private adapters. The paper gives no weights or rate.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device
from fedduet.backbone.pixels import Pixels
from fedduet.core.compute import AUTO, Compute
from fedduet.data.store import Store
from fedduet.evaluation.jobs import FORMAT, Inversion
from fedduet.federation.seeding import seeded
from fedduet.federation.summaries import summarise

RATE, SMOOTHNESS, SIZE = 0.02, 0.05, 0.01


def build(job: Inversion, results: Path, compute: Compute = AUTO) -> None:
    backbone = Backbone.load(
        job.weights.output(results).parent, choose_device(compute), False, compute.compile
    )
    store = Store(job.data.output(results))
    pixels, largest = Pixels(store, backbone), max(batch for batch, _ in job.attacks)
    with seeded(backbone.device, job.seed, "inversion") as rng:
        originals = pixels.load(rng.permutation(np.flatnonzero(~store.is_test))[:largest].tolist())
        features = F.normalize(backbone.image(pixels.finish(originals)), dim=-1)
        targets = torch.stack([summarise(features[:batch], noise) for batch, noise in job.attacks])
        start = 0.4 + 0.2 * torch.rand(len(targets), *originals.shape[1:])
    pictures = invert(backbone, pixels, targets, start, job.steps)
    FORMAT.write_arrays(job.output(results), {"originals": originals.numpy(), "pictures": pictures})


def invert(
    backbone: Backbone, pixels: Pixels, targets: Tensor, start: Tensor, steps: tuple[int, ...]
) -> np.ndarray:
    """From `start` [A, H, W, 3] in [0, 1] to uint8 pictures [A, steps, H, W, 3]."""
    x, targets = start.to(backbone.device, copy=True).requires_grad_(), targets.to(backbone.device)
    optimiser, kept = torch.optim.Adam([x], RATE), []
    for step in range(1, max(steps) + 1):
        cosine = F.cosine_similarity(backbone.image(pixels.finish(255 * x)), targets)
        variation = x.diff(dim=1).abs().mean() + x.diff(dim=2).abs().mean()
        (SMOOTHNESS * variation + SIZE * (x - 0.5).square().mean() - cosine.mean()).backward()
        optimiser.step()
        optimiser.zero_grad()
        x.data.clamp_(0, 1)
        if step in steps:
            kept.append((255 * x.detach()).round().byte())
    return torch.stack(kept, dim=1).cpu().numpy()
