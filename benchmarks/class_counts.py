"""Holds the `classesK` split to fed-mammoth's: python -m benchmarks.class_counts MAMMOTH.

MAMMOTH is a checkout of aimagelab/fed-mammoth at 09a9508. Its function is imported and run, and
nothing of it is kept.
"""

import io
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from benchmarks.rivals import load
from fedduet.data.splits import split_by_count

CLASSES, CLIENTS, COUNT, IMAGES, DRAWS = 10, 10, 2, 100, 1000
LABELS = np.repeat(np.arange(CLASSES), IMAGES)


def theirs(kind: Any) -> np.ndarray:
    """Training images [clients, classes]."""
    dataset = kind(CLIENTS, 1, "quantity", None, COUNT)
    dataset.N_TASKS, dataset.N_CLASSES_PER_TASK = 1, CLASSES
    dataset.train_dataset = dataset.test_dataset = SimpleNamespace(data=LABELS, targets=LABELS)
    with redirect_stdout(io.StringIO()):
        dataset._split_fcil(CLIENTS, "quantity", class_quantity=COUNT)
    return np.array([np.bincount(held, minlength=CLASSES) for held in dataset.train_targets[0]])


def ours(rng: np.random.Generator) -> np.ndarray:
    owners = split_by_count(LABELS, CLIENTS, COUNT, rng)
    return np.array([np.bincount(LABELS[owners == c], minlength=CLASSES) for c in range(CLIENTS)])


def statistics(held: np.ndarray) -> dict[str, float]:
    holds = (held > 0).astype(int)
    holders, common = holds.sum(axis=0), (holds @ holds.T)[np.triu_indices(CLIENTS, 1)]
    return {
        "classes with one holder": (holders == 1).sum(),
        "the most holders of a class": holders.max(),
        "pairs of clients with the same classes": (common == COUNT).sum(),
        "images of the smallest client": held.sum(axis=1).min(),
        "images of the largest client": held.sum(axis=1).max(),
    }


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    unused = "transformers transformers.tokenization_utils_base kornia"
    kind = load(Path(sys.argv[1], "_datasets", "_utils.py"), unused)["BaseDataset"]
    np.random.seed(0)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    sides = [
        [statistics(draw()) for _ in range(DRAWS)]
        for draw in (lambda: ours(rng), lambda: theirs(kind))
    ]
    print("| Mean, with its standard error | Ours | Theirs |\n|---|--:|--:|")
    for name in sides[0][0]:
        values = ([draw[name] for draw in side] for side in sides)
        cells = (f"{np.mean(v):.2f} ± {np.std(v) / DRAWS**0.5:.2f}" for v in values)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
