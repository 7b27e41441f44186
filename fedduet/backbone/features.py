"""Frozen image features, computed once per image and backbone for all methods and seeds."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedduet.backbone.cache import (
    DIGEST_BYTES,
    FORMAT,
    Writer,
    broken_file,
    read_digests,
    read_features,
)
from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device
from fedduet.backbone.jobs import Features
from fedduet.backbone.pixels import Pixels
from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import UserError
from fedduet.data.store import Store

log = logging.getLogger(__name__)
BATCH = 128
CPU_BATCH = 8
"""With more images a pass, a CPU spends its time on page faults for the activations."""
SAVE_SECONDS = 30

Row = dict[str, np.ndarray]
Known = dict[bytes, tuple[dict[str, np.ndarray], int]]
"""By an image's digest, a cache that has its features, and its row there."""


class _Loaded(NamedTuple):
    digests: list[bytes]
    new: list[int]
    """The places in this batch of the images that no cache has."""
    pixels: Tensor | None


def build(job: Features, results: Path, compute: Compute = AUTO) -> None:
    folder = job.weights.output(results).parent
    backbone = Backbone.load(folder, choose_device(compute), job.precision, compute.compile)
    manifest, store = job.output(results), Store(job.data.output(results))
    others = sorted(manifest.parent.parent.glob(f"*/{manifest.name}"))
    others = [path for path in others if path != manifest]
    first_row = int((~store.is_test).sum()) if job.test_only else 0
    write_features(manifest, store, backbone, job.tower, others, first_row, job.crop_tests)


def write_features(
    manifest: Path,
    store: Store,
    backbone: Backbone,
    tower: str = "",
    others: Sequence[Path] = (),
    first_row: int = 0,
    crop_tests: bool = False,
) -> None:
    """`Backbone.frozen_features` for the rows of the store from `first_row` on.

    An image that is in one of the `others`, from the same `tower` and precision, is copied from it.
    So another cap, or a validation split, costs only the images that are new.
    """
    precision = str(backbone.precision).removeprefix("torch.")
    writer, known = Writer(manifest, tower, precision), _known(others, tower, precision)
    if writer.rows:
        log.info("features: resuming after %d images", writer.rows)
    pixels, due = Pixels(store, backbone, crop_tests), time.monotonic() + SAVE_SECONDS

    def copied(digest: bytes) -> Row:
        arrays, row = known[digest]
        return {name: values[row] for name, values in arrays.items()}

    try:
        for digests, new, loaded in _ahead(pixels, first_row + writer.rows, known):
            computed = iter(() if loaded is None else _compute(pixels, backbone, loaded))
            rows = [next(computed) if i in new else copied(d) for i, d in enumerate(digests)]
            features = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
            writer.append(digests, features)
            if time.monotonic() > due:
                writer.save()
                due, total = time.monotonic() + SAVE_SECONDS, len(store) - first_row
                log.info(
                    "features: %d of %d", writer.rows, total, extra={"done": writer.rows / total}
                )
    except KeyboardInterrupt:
        writer.save()
        raise
    except OSError:
        writer.discard_unsaved()
        raise
    writer.finish()


def _known(manifests: Sequence[Path], tower: str, precision: str) -> Known:
    known: Known = {}
    for manifest in manifests:
        try:
            facts = FORMAT.read_json(manifest)
        except UserError:  # it is rebuilt when a run needs it
            continue
        alike = (facts.get("tower"), facts.get("precision")) == (tower, precision)
        if alike and not broken_file(manifest):
            arrays = {name: read_features(manifest, name) for name in facts["widths"]}
            known |= {digest: (arrays, row) for row, digest in enumerate(read_digests(manifest))}
    return known


def _ahead(pixels: Pixels, first: int, known: Known) -> Iterator[_Loaded]:
    """The batches from row `first`. A thread decodes the next while the tower works on this one."""
    store = pixels.store

    def load(start: int) -> _Loaded:
        rows = range(start, min(start + BATCH, len(store)))
        digests = [pixels.digest(row)[:DIGEST_BYTES] for row in rows]
        new = [place for place, digest in enumerate(digests) if digest not in known]
        if not (wanted := [rows[place] for place in new]):
            return _Loaded(digests, new, None)
        if held is None or pixels.crops(wanted):
            return _Loaded(digests, new, pixels.load(wanted))
        return _Loaded(digests, new, held[wanted])

    held = pixels.held
    with ThreadPoolExecutor(1, "images") as pool:
        following = pool.submit(load, first)
        for start in range(first, len(store), BATCH):
            current, following = following, pool.submit(load, start + BATCH)
            yield current.result()


def _compute(pixels: Pixels, backbone: Backbone, loaded: Tensor) -> list[Row]:
    size = CPU_BATCH if backbone.device.type == "cpu" else BATCH
    parts = [backbone.frozen_features(pixels.finish(part)) for part in loaded.split(size)]
    joined = {name: np.concatenate([p[name].cpu().numpy() for p in parts]) for name in parts[0]}
    return [{name: values[i] for name, values in joined.items()} for i in range(len(loaded))]
