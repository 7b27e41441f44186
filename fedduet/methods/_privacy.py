"""The Gaussian mechanism, calibrated exactly (Balle and Wang, ICML 2018)."""

import math
from functools import cache

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr
from torch import Tensor


@cache
def gaussian_sigma(epsilon: float, delta: float) -> float:
    """The least deviation that makes a statistic of L2 sensitivity 1 (ε, δ)-private."""

    def excess(log_sigma: float) -> float:
        sigma = math.exp(log_sigma)
        a, b = 0.5 / sigma, epsilon * sigma
        return ndtr(a - b) - math.exp(epsilon + log_ndtr(-a - b)) - delta

    return math.exp(brentq(excess, -30, 60, xtol=1e-12) + 1e-11)


def noised(statistic: Tensor, sigma: float, rng: np.random.Generator) -> Tensor:
    """In float64, on the host."""
    exact = statistic.to("cpu", torch.float64)
    return exact + sigma * torch.tensor(rng.standard_normal(exact.shape)) if sigma else exact
