"""Optimising a picture until its feature points the way of a summary (§6.4.2).

The summary comes from the untrained towers, which the attacker knows exactly. That is its best
case: later summaries also pass through private adapters. The loss is the paper's, which gives no
weights or rate.

Departure: optimising plain pixels matches the feature with noise, even for a single image. So the
picture is a sum of layers from one pixel up to the dataset's size, and is shifted at random in each
step. Both were chosen on single images alone.
"""

import logging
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

log = logging.getLogger(__name__)
RATE, SMOOTHNESS, SIZE = 0.02, 0.1, 0.01
COARSE = 8
"""Layers with more pixels across than this learn more slowly, in proportion."""
SHIFT = 1 / 56
"""The largest shift as a share of the backbone's input, which makes 4 of 224 pixels."""
STRANGERS = 64
"""Images that are in no summary. A picture's likeness to them is what chance gives."""


def build(job: Inversion, results: Path, compute: Compute = AUTO) -> None:
    backbone = Backbone.load(
        job.weights.output(results).parent, choose_device(compute), False, compute.compile
    )
    store = Store(job.data.output(results))
    pixels, largest = Pixels(store, backbone), max(batch for batch, _ in job.attacks)
    with seeded(backbone.device, job.seed, "inversion") as rng:
        rows = rng.permutation(np.flatnonzero(~store.is_test))[: largest + STRANGERS].tolist()
        images = pixels.load(rows) if pixels.held is None else pixels.held[rows].cpu()
        features = F.normalize(backbone.image(pixels.finish(images[:largest])), dim=-1)
        targets = torch.stack([summarise(features[:batch], noise) for batch, noise in job.attacks])
        pictures = invert(backbone, pixels, targets, images.shape[1], job.steps)
    arrays = {"originals": images[:largest].numpy(), "strangers": images[largest:].numpy()}
    FORMAT.write_arrays(job.output(results), arrays | {"pictures": pictures}, compressed=True)


def invert(
    backbone: Backbone, pixels: Pixels, targets: Tensor, side: int, steps: tuple[int, ...]
) -> np.ndarray:
    """From target features [A, D] to uint8 pictures [A, steps, side, side, 3]."""
    targets, size = targets.to(backbone.device), backbone.model.visual.image_size
    sides = [2**power for power in range(side.bit_length()) if 2**power < side] + [side]
    layers = [(0.02 * torch.randn(len(targets), 3, n, n)).to(backbone.device) for n in sides]
    groups = [
        {"params": [layer.requires_grad_()], "lr": RATE / max(1, n / COARSE)}
        for layer, n in zip(layers, sides, strict=True)
    ]
    optimiser, reach, kept = torch.optim.Adam(groups), round(SHIFT * size[0]), []
    for step in range(1, max(steps) + 1):
        picture = 0.5 + torch.stack([_resized(layer, (side, side)) for layer in layers]).sum(dim=0)
        shift = torch.randint(-reach, reach + 1, (2,)).tolist()
        shown = _resized(picture, size).clamp(0, 1).roll(shift, dims=(2, 3))
        features = backbone.image(pixels.finish(255 * shown.permute(0, 2, 3, 1)))
        variation = picture.diff(dim=2).abs().mean() + picture.diff(dim=3).abs().mean()
        penalty = SMOOTHNESS * variation + SIZE * (picture - 0.5).square().mean()
        (penalty - F.cosine_similarity(features, targets).mean()).backward()
        optimiser.step()
        optimiser.zero_grad()
        if step in steps:
            kept.append((255 * picture.detach().clamp(0, 1)).round().byte().permute(0, 2, 3, 1))
        if step % 50 == 0:
            log.info(
                "inversion: step %d of %d", step, max(steps), extra={"done": step / max(steps)}
            )
    return torch.stack(kept, dim=1).cpu().numpy()


def _resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    return F.interpolate(images, size, mode="bicubic", antialias=True)
