"""How like the real images an inversion's pictures are. A bundle has these, and no real image."""

from collections.abc import Callable, Mapping
from math import log10, nan
from statistics import fmean

import numpy as np

ROUNDING_ERROR = 1 / 12
"""The mean squared error of rounding to whole levels, below which images count as the same."""


def psnr(picture: np.ndarray, image: np.ndarray) -> float:
    """Eq. 13 for uint8 images. It stays finite if they are equal."""
    error = np.mean(np.square(picture.astype(float) - image))
    return 10 * log10(255**2 / max(error, ROUNDING_ERROR))


def ssim(picture: np.ndarray, image: np.ndarray) -> float:
    """Eq. 14 for uint8 images."""
    from skimage.metrics import structural_similarity  # slow to import

    return float(structural_similarity(image, picture, channel_axis=2))


def scored(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """An inversion's arrays, with scores [attacks, steps, images] in place of the real images."""
    if "originals" not in arrays:  # they come from a bundle
        return dict(arrays)
    pictures, originals = arrays["pictures"], arrays["originals"]
    strangers = arrays.get("strangers", originals[:0])  # version 1 has none
    return {
        "pictures": pictures,
        "psnr": _scores(pictures, originals, psnr),
        "ssim": _scores(pictures, originals, ssim),
        "over_grey": over_grey(pictures, originals),
        "strangers_over_grey": over_grey(pictures, strangers),
    }


def over_grey(pictures: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Each picture's PSNR against each image, less that of a flat grey picture.

    A dull image has a high PSNR against any smooth picture, which says nothing about the attack.
    """
    grey = np.full_like(pictures[:1, :1], 128)
    return _scores(pictures, images, psnr) - _scores(grey, images, psnr)


def _scores(
    pictures: np.ndarray, images: np.ndarray, metric: Callable[[np.ndarray, np.ndarray], float]
) -> np.ndarray:
    scores = np.empty((*pictures.shape[:2], len(images)))
    for attack, step, row in np.ndindex(scores.shape):
        scores[attack, step, row] = metric(pictures[attack, step], images[row])
    return scores


def gain(own: np.ndarray, strangers: np.ndarray) -> float:
    """A picture's best score in its own batch, less its mean best score in batches of strangers."""
    size = len(own)
    starts = range(0, len(strangers) - size + 1, size)
    chance = [strangers[start : start + size].max() for start in starts]
    return float(own.max()) - fmean(chance) if chance else nan
