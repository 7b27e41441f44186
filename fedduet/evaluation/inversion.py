"""Optimising a picture until its feature points the way of a summary (§6.4.2).

The summary comes from the untrained towers, which the attacker knows exactly. That is its best
case: later summaries also pass through private adapters. The loss is the paper's, which gives no
weights or rate.

Optimising plain pixels matches the feature with noise, even for a single image. So we depart from
the paper in three ways, each of which was chosen on single images alone:

- The attacker has other images of the same dataset. A regression on them gives a first guess,
  and the penalty on the picture's size measures from that guess.
- What is added to the guess is a sum of layers, from one pixel up to the dataset's size.
- The picture is shifted at random in each step.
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
RATE, SMOOTHNESS, SIZE = 0.02, 0.1, 5.0
COARSE = 8
"""Layers with more pixels across than this learn more slowly, in proportion."""
SHIFT = 1 / 56
"""The largest shift as a share of the backbone's input, which makes 4 of 224 pixels."""
STRANGERS = 64
"""Images that are in no summary. A picture's likeness to them is what chance gives."""
KNOWN = 1024
"""Further images, which the attacker has. None is in a summary or among the strangers."""
RIDGE = 0.1


def build(job: Inversion, results: Path, compute: Compute = AUTO) -> None:
    backbone = Backbone.load(
        job.weights.output(results).parent, choose_device(compute), False, compute.compile
    )
    store = Store(job.data.output(results))
    pixels, largest = Pixels(store, backbone), max(batch for batch, _ in job.attacks)
    with seeded(backbone.device, job.seed, "inversion") as rng:
        unknown = largest + STRANGERS
        rows = rng.permutation(np.flatnonzero(~store.is_test))[: unknown + KNOWN].tolist()
        images = pixels.load(rows) if pixels.held is None else pixels.held[rows].cpu()
        parts = [backbone.image(pixels.finish(part)).cpu() for part in images.split(16)]
        features = F.normalize(torch.cat(parts), dim=-1)
        targets = torch.stack([summarise(features[:batch], noise) for batch, noise in job.attacks])
        guesses = first_guess(targets, features[unknown:], images[unknown:])
        pictures = invert(backbone, pixels, targets, guesses, job.steps)
    arrays = {"originals": images[:largest].numpy(), "strangers": images[largest:unknown].numpy()}
    FORMAT.write_arrays(job.output(results), arrays | {"pictures": pictures}, compressed=True)


def first_guess(targets: Tensor, features: Tensor, images: Tensor) -> Tensor:
    """Pictures [A, 3, side, side] from 0 to 1, by ridge regression from features to pixels.

    It is fitted to the unit `features` of the uint8 `images`. With no images, it guesses grey.
    """
    gram = features @ features.T + RIDGE * torch.eye(len(features))
    shares = torch.linalg.solve(gram, features @ F.normalize(targets, dim=-1).T)
    guesses = 0.5 + torch.einsum("na,nhwc->achw", shares, images / 255 - 0.5)
    return guesses.clamp(0, 1)


def invert(
    backbone: Backbone, pixels: Pixels, targets: Tensor, guesses: Tensor, steps: tuple[int, ...]
) -> np.ndarray:
    """From target features [A, D] and first guesses to uint8 pictures [A, steps, side, side, 3]."""
    targets, guesses = targets.to(backbone.device), guesses.to(backbone.device)
    side, size = guesses.shape[-1], backbone.model.visual.image_size
    sides = [2**power for power in range(side.bit_length()) if 2**power < side] + [side]
    layers = [(0.02 * torch.randn(len(targets), 3, n, n)).to(backbone.device) for n in sides]
    groups = [
        {"params": [layer.requires_grad_()], "lr": RATE / max(1, n / COARSE)}
        for layer, n in zip(layers, sides, strict=True)
    ]
    optimiser, reach, kept = torch.optim.Adam(groups), round(SHIFT * size[0]), []
    for step in range(1, max(steps) + 1):
        change = torch.stack([_resized(layer, (side, side)) for layer in layers]).sum(dim=0)
        picture = guesses + change
        shift = torch.randint(-reach, reach + 1, (2,)).tolist()
        shown = _resized(picture, size).clamp(0, 1).roll(shift, dims=(2, 3))
        features = backbone.image(pixels.finish(255 * shown.permute(0, 2, 3, 1)))
        variation = picture.diff(dim=2).abs().mean() + picture.diff(dim=3).abs().mean()
        penalty = SMOOTHNESS * variation + SIZE * change.square().mean()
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
