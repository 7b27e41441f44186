"""The summary of its images that a client sends, and that an attacker may try to invert."""

import torch
from torch import Tensor


def summarise(features: Tensor, noise: float) -> Tensor:
    """Eq. 20: the mean of a batch's unit image features, plus Laplace(0, σ) per coordinate."""
    mean = features.mean(dim=0).cpu()
    return mean + noise * torch.distributions.Laplace(0.0, 1.0).sample(mean.shape)
