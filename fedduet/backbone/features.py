"""Frozen image features, computed once per dataset and backbone for all methods and seeds."""

from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device
from fedduet.backbone.jobs import Features
from fedduet.backbone.pixels import Pixels
from fedduet.data.store import Store
from fedduet.files import Format, atomic

FORMAT = Format("fedduet-features", 1)
BATCH, FLOAT = 128, "<f4"


def build(job: Features, results: Path) -> None:
    folder = job.weights.output(results).parent
    backbone = Backbone.load(folder, choose_device(), job.mixed_precision)
    store = Store(job.data.output(results))
    write_features(job.output(results), store, backbone)


def write_features(manifest: Path, store: Store, backbone: Backbone) -> None:
    """`Backbone.frozen_features` for every row of the store, each appended to its own file."""
    pixels, count = Pixels(store, backbone), len(store)
    files: dict[str, BinaryIO] = {}
    widths = {}
    with ExitStack() as stack:
        for start in range(0, count, BATCH):
            rows = range(start, min(start + BATCH, count))
            held = pixels.held
            batch = pixels.finish(pixels.load(rows) if held is None else held[start : rows.stop])
            for name, values in backbone.frozen_features(batch).items():
                if name not in files:
                    scratch = stack.enter_context(atomic(manifest.with_name(f"{name}.bin")))
                    files[name] = stack.enter_context(scratch.open("wb"))
                    widths[name] = values.shape[1]
                files[name].write(values.cpu().numpy().astype(FLOAT).tobytes())
    FORMAT.write_json(manifest, {"rows": count, "widths": widths})


def read_features(manifest: Path, name: str) -> np.ndarray:
    """[rows, width], mapped and not loaded."""
    sizes = FORMAT.read_json(manifest)
    with FORMAT.reading(path := manifest.with_name(f"{name}.bin")):
        return np.memmap(path, FLOAT, "r", shape=(sizes["rows"], sizes["widths"][name]))
