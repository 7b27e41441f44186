"""The loader alone, on 224-pixel images in the page cache: python -m benchmarks.loader."""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat

import numpy as np
import open_clip

from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device
from fedduet.backbone.pixels import Pixels
from fedduet.data.source import Entry, png
from fedduet.data.store import Store, write_store

IMAGES, BATCH, SIDE = 4096, 16, 224


def main() -> None:
    rng = np.random.default_rng(0)
    noise = png(rng.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8))
    entries = [Entry(str(row), 0, lambda: noise) for row in range(IMAGES)]
    backbone = Backbone(open_clip.create_model("ViT-B-32-quickgelu"), choose_device())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "manifest.json")
        write_store(path, entries, [], side=SIDE, classes=["a"])
        pixels = Pixels(Store(path), backbone)

        def epoch(crop: np.random.Generator | None) -> None:
            for rows in rng.permutation(IMAGES).reshape(-1, BATCH).tolist():
                pixels.load(rows, crop)

        for name, crop in (("as stored", None), ("random crops", rng)):
            seconds = median(repeat(partial(epoch, crop), number=1, repeat=3))
            print(f"{name}: {IMAGES / seconds:,.0f} images a second")


if __name__ == "__main__":
    main()
