"""Zero-shot CIFAR-100 with open_clip's text tower alone, under two spellings of the class names.

python -m benchmarks.continual_clip ARCHIVES

Continual-CLIP publishes Avg 75.17 and Last 66.72 for this backbone, template and class order.
"""

import sys
from pathlib import Path

import numpy as np
import open_clip
import torch

from fedduet.backbone.cache import read_features
from fedduet.data.store import Store
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan

TEMPLATE = "a bad photo of a {}."


def main(archives: str) -> None:
    config = {"preset": "paper", "archives": archives}
    plan = Plan(config, Path("results"))
    run = plan.run("zeroshot", "cifar100", "iid", 10, 42)
    assert run.features
    store = Store(ensure(run.data, plan.results))
    images = read_features(ensure(run.features, plan.results), "image")
    model = open_clip.create_model(f"local-dir:{ensure(run.weights, plan.results).parent}").eval()
    for space in (" ", "_"):
        texts = [TEMPLATE.format(name.replace(" ", space)) for name in store.classes]
        with torch.no_grad():
            weights = model.encode_text(open_clip.tokenize(texts), normalize=True).numpy()
        steps = []
        for task in store.tasks(10):
            rows, seen = store.rows(task.seen, test=True), np.array(task.seen)
            tested = images[rows - len(store)]  # zero-shot's cache has the last rows alone
            guesses = seen[(tested @ weights[seen].T).argmax(axis=1)]
            steps.append(100 * np.mean(guesses == store.labels[rows]))
        print(f"maple{space}tree: Avg {np.mean(steps):.2f}, Last {steps[-1]:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
