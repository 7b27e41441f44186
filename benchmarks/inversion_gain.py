"""How the inversion's gain varies from batch to batch: python -m benchmarks.inversion_gain.

The attack itself is too slow to repeat on a CPU, so this scores its first guess alone. It reads
only training images.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from fedduet.backbone.cache import read_features
from fedduet.data.store import Store
from fedduet.evaluation.inversion import KNOWN, STRANGERS, first_guess
from fedduet.evaluation.likenesses import gain, over_grey
from fedduet.paper.claims import LIKENESS
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan

DRAWS = 200


def gains(features: torch.Tensor, images: np.ndarray, size: int) -> np.ndarray:
    """For each draw, the gain of the guess from its own summary, and from another draw's.

    The attacker has the first images, and they are never drawn.
    """
    rng, others = np.random.default_rng(0), np.arange(KNOWN, len(images))
    draws = [rng.choice(others, size + STRANGERS, replace=False) for _ in range(DRAWS)]
    summaries = torch.stack([features[rows[:size]].mean(dim=0) for rows in draws])
    guesses = first_guess(summaries, features[:KNOWN], torch.from_numpy(images[:KNOWN]))
    pictures = (255 * guesses).round().byte().permute(0, 2, 3, 1).numpy()
    found = []
    for draw, rows in enumerate(draws):
        (scores,) = over_grey(pictures[None, [draw, draw - 1]], images[rows])
        found.append([gain(each[:size], each[size:]) for each in scores])
    return np.array(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--archives", default="data", help="the folder that has CIFAR-100")
    results = Path("results")
    config = {"preset": "quick", "backbone": "ViT-B-32-quickgelu:openai", "train_per_class": 20}
    config |= {"test_per_class": 10, "archives": parser.parse_args().archives}
    plan = Plan(config, results)
    cached = plan.run("fed_ridge", "cifar100", "iid", 5, 42).features
    assert cached is not None
    store = Store(ensure(cached.data, results))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~store.is_test))
    features = torch.from_numpy(read_features(ensure(cached, results), "image")[rows])
    images = np.stack([np.asarray(store.image(row)) for row in rows])
    for size in (1, 16):
        found = gains(F.normalize(features, dim=-1), images, size)
        for whose, values in zip(("its own", "another"), found.T, strict=True):
            print(
                f"Batch of {size}, from {whose} summary: mean gain {values.mean():.2f} dB, "
                f"standard deviation {values.std(ddof=1):.2f}, "
                f"above {LIKENESS} dB in {np.mean(values > LIKENESS):.0%} of the draws"
            )


if __name__ == "__main__":
    main()
