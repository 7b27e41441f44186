"""How like the real images an inversion's pictures are. A bundle has these, and no real image."""

from collections.abc import Mapping
from math import nan
from statistics import fmean

import numpy as np

from fedduet.evaluation.metrics import likeness


def scored(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """An inversion's arrays, with scores [attacks, steps, images] in place of the real images."""
    if "originals" not in arrays:  # they come from a bundle
        return dict(arrays)
    pictures, originals = arrays["pictures"], arrays["originals"]
    strangers = arrays.get("strangers", originals[:0])  # version 1 has none
    return {
        "pictures": pictures,
        "psnr": _scores(pictures, originals, "psnr"),
        "ssim": _scores(pictures, originals, "ssim"),
        "over_grey": over_grey(pictures, originals),
        "strangers_over_grey": over_grey(pictures, strangers),
    }


def over_grey(pictures: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Each picture's PSNR against each image, less that of a flat grey picture.

    A dull image has a high PSNR against any smooth picture, which says nothing about the attack.
    """
    grey = np.full_like(pictures[:1, :1], 128)
    return _scores(pictures, images, "psnr") - _scores(grey, images, "psnr")


def _scores(pictures: np.ndarray, images: np.ndarray, metric: str) -> np.ndarray:
    scores = np.empty((*pictures.shape[:2], len(images)))
    for attack, step, row in np.ndindex(scores.shape):
        scores[attack, step, row] = likeness(pictures[attack, step], images[[row]], metric)
    return scores


def gain(own: np.ndarray, strangers: np.ndarray) -> float:
    """A picture's best score in its own batch, less its mean best score in batches of strangers."""
    size = len(own)
    starts = range(0, len(strangers) - size + 1, size)
    chance = [strangers[start : start + size].max() for start in starts]
    return float(own.max()) - fmean(chance) if chance else nan
