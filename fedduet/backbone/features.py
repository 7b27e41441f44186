"""Frozen image features, computed once per dataset and backbone for all methods and seeds."""

from pathlib import Path

import numpy as np

from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device
from fedduet.backbone.jobs import Features
from fedduet.backbone.pixels import Pixels
from fedduet.data.store import Store
from fedduet.files import Format

FORMAT = Format("fedduet-features", 1)
BATCH = 128


def build(job: Features, results: Path) -> None:
    folder = job.weights.output(results).parent
    backbone = Backbone.load(folder, choose_device(), job.mixed_precision)
    store = Store(job.data.output(results))
    FORMAT.write_arrays(job.output(results), compute_features(store, backbone))


def compute_features(store: Store, backbone: Backbone) -> dict[str, np.ndarray]:
    """`Backbone.frozen_features` for every row of the store."""
    pixels, count = Pixels(store, backbone), len(store)
    tables: dict[str, np.ndarray] = {}
    for start in range(0, count, BATCH):
        batch = pixels.finish(pixels.load(range(start, min(start + BATCH, count))))
        for name, values in backbone.frozen_features(batch).items():
            if name not in tables:
                tables[name] = np.empty((count, values.shape[1]), np.float32)
            tables[name][start : start + BATCH] = values.cpu().numpy()
    return tables


def read_features(path: Path, name: str) -> np.ndarray:
    return FORMAT.read_arrays(path, name)[name]
