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
        "strangers_psnr": _scores(pictures, strangers, "psnr"),
    }


def _scores(pictures: np.ndarray, images: np.ndarray, metric: str) -> np.ndarray:
    scores = np.empty((*pictures.shape[:2], len(images)))
    for attack, step, row in np.ndindex(scores.shape):
        scores[attack, step, row] = likeness(pictures[attack, step], images[[row]], metric)
    return scores


def gain(psnr: np.ndarray, strangers_psnr: np.ndarray) -> float:
    """A picture's best PSNR in its own batch, less the mean of its best in batches of strangers."""
    size = len(psnr)
    starts = range(0, len(strangers_psnr) - size + 1, size)
    chance = [strangers_psnr[start : start + size].max() for start in starts]
    return float(psnr.max()) - fmean(chance) if chance else nan
