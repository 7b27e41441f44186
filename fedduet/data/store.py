"""Prepared images: their encoded bytes end to end in images.bin, an index, and a manifest."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedduet.data.source import Entry
from fedduet.errors import UserError
from fedduet.files import Format, atomic

FORMAT = Format("fedduet-images", 1)


class Store:
    """Images are numbered by row, training images first."""

    def __init__(self, manifest: Path) -> None:
        self.manifest = FORMAT.read_json(manifest)
        self.classes: list[str] = self.manifest["classes"]
        index = FORMAT.read_arrays(manifest.with_name("index.npz"))
        self.labels, self.is_test, self.names = index["labels"], index["is_test"], index["names"]
        self._offsets = index["offsets"]
        with FORMAT.reading(images := manifest.with_name("images.bin")):
            self._bytes = np.memmap(images, np.uint8, "r", shape=(int(self._offsets[-1]),))

    def __len__(self) -> int:
        return len(self.labels)

    def image(self, row: int) -> Image.Image:
        return _decode(self._bytes[self._offsets[row] : self._offsets[row + 1]].tobytes())

    def rows(self, classes: Sequence[int], *, test: bool) -> np.ndarray:
        return np.flatnonzero(np.isin(self.labels, classes) & (self.is_test == test))


def write_store(manifest: Path, train: list[Entry], test: list[Entry], **facts: Any) -> None:
    """Write a store. `facts` go into the manifest, and must include `classes`."""
    entries, offsets = train + test, [0]
    with atomic(manifest.with_name("images.bin")) as scratch, scratch.open("wb") as file:
        for entry in entries:
            encoded = entry.load()
            try:
                _decode(encoded)  # fail now, not hours into a run
            except OSError as error:
                raise UserError(f"{entry.name} is not a readable image: {error}") from error
            offsets.append(offsets[-1] + file.write(encoded))
    index = {
        "offsets": offsets,
        "labels": [entry.label for entry in entries],
        "names": [entry.name for entry in entries],
        "is_test": np.arange(len(entries)) >= len(train),
    }
    FORMAT.write_arrays(manifest.with_name("index.npz"), index)
    FORMAT.write_json(manifest, {**facts, "n_train": len(train), "n_test": len(test)})


def _decode(encoded: bytes) -> Image.Image:
    return Image.open(io.BytesIO(encoded)).convert("RGB")
