"""Prepared images: their bytes end to end in a memory-mapped file, an index, and a manifest."""

import io
import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedduet.core.errors import UserError
from fedduet.core.files import Format, atomic
from fedduet.data.depth import FULL, eight_bits, is_deep
from fedduet.data.source import Entry
from fedduet.data.stream import Task, class_incremental, reordered, sequence

FORMAT = Format("fedduet-images", 2)
IN_FLIGHT = 256


class Store:
    """Images are numbered by row, training images first. A part is a domain or a member dataset."""

    def __init__(self, manifest: Path) -> None:
        self.manifest = FORMAT.read_json(manifest)
        self.classes: list[str] = self.manifest["classes"]
        self._index = manifest.with_name("index.npz")
        index = FORMAT.read_arrays(self._index, "labels", "parts", "is_test", "offsets")
        self.labels, self.parts, self.is_test, offsets = index.values()
        self._starts, self._ends = offsets[:-1], offsets[1:]
        if "images" in self.manifest:
            rows = FORMAT.read_arrays(self._index, "rows")["rows"]
            self._starts, self._ends = self._starts[rows], self._ends[rows]
        self.steps: np.ndarray | None = None
        """A run sets these to its scenario's. They then say which rows belong to a task."""
        images = images_file(manifest)
        with FORMAT.reading(images):
            self._bytes = np.memmap(images, np.uint8, "r", shape=(int(offsets[-1]),))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def names(self) -> np.ndarray:
        return FORMAT.read_arrays(self._index, "names")["names"]

    @property
    def sites(self) -> np.ndarray:
        """Each training image's client, in a dataset that names them."""
        return FORMAT.read_arrays(self._index, "sites")["sites"]

    @property
    def recorded_steps(self) -> np.ndarray:
        """Each training image's step, in a dataset that names them."""
        return FORMAT.read_arrays(self._index, "steps")["steps"]

    @property
    def cropped(self) -> bool:
        """Whether photographs were cut to squares. Version 1 does not say, so any may be."""
        return bool(self.manifest.get("cropped", self.encoded(0).startswith(b"P6\n224 224")))

    def encoded(self, row: int) -> bytes:
        return self._bytes[self._starts[row] : self._ends[row]].tobytes()

    def image(self, row: int) -> Image.Image:
        return _decode(self.encoded(row))

    def squares(self, rows: Sequence[int], side: int, out: np.ndarray) -> bool:
        """Fill `out` [B, side, side, 3], if these images are stored as just those pixels.

        Nothing is decoded, and NumPy copies without the GIL.
        """
        header, stored = b"P6\n%d %d\n255\n" % (side, side), self._bytes.view(np.ndarray)
        for row, place in zip(rows, out, strict=True):
            content = stored[self._starts[row] : self._ends[row]]
            if content[: len(header)].tobytes() != header:
                return False
            place.reshape(-1)[:] = content[len(header) :]
        return True

    def rows(self, classes: Sequence[int], *, test: bool) -> np.ndarray:
        return np.flatnonzero(np.isin(self.labels, classes) & (self.is_test == test))

    def task_rows(self, task: Task, *, test: bool) -> np.ndarray:
        if self.steps is not None:
            return np.flatnonzero((self.steps == task.index) & (self.is_test == test))
        rows = self.rows(task.classes, test=test)
        return rows[self.parts[rows] == task.index] if task.stream == "domain" else rows

    def tasks(
        self, count: int, order: int | Sequence[int] | None = None, initial: int | None = None
    ) -> list[Task]:
        """The stream: `count` groups of classes, or the first `count` parts."""
        stream = self.manifest["stream"]
        if stream == "class":
            return class_incremental(reordered(self.manifest["class_order"], order), count, initial)
        if stream == "domain":
            return sequence([tuple(range(len(self.classes)))] * count, stream)
        groups = (np.unique(self.labels[self.parts == part]) for part in range(count))
        return sequence([tuple(group.tolist()) for group in groups], stream)


def images_file(manifest: Path) -> Path:
    return manifest.parent / FORMAT.read_json(manifest).get("images", "images.bin")


def broken_file(manifest: Path) -> Path | None:
    """Version 1 has no checksum, so there each image must at least begin as one does."""
    images = images_file(manifest)
    if not images.exists():
        return images
    store = Store(manifest)
    if "crc32" in store.manifest:
        return None if zlib.crc32(store._bytes.data) == store.manifest["crc32"] else images
    return None if store._bytes[store._starts].all() else images


def write_split(manifest: Path, whole: Path, train: Sequence[int], test: Sequence[int]) -> None:
    """A store of some rows of another, whose images it reads where they are."""
    rows, index = np.array([*train, *test]), FORMAT.read_arrays(whole.with_name("index.npz"))
    index |= {name: values[rows] for name, values in index.items() if name != "offsets"}
    index |= {"rows": rows, "is_test": np.arange(len(rows)) >= len(train)}
    images = os.path.relpath(images_file(whole), manifest.parent)
    _write_index(manifest, index, FORMAT.read_json(whole) | {"images": images})


def write_store(
    manifest: Path,
    train: list[Entry],
    test: list[Entry],
    *,
    side: int | None = None,
    upright: bool = False,
    white: float | None = None,
    threads: int = 1,
    **facts: Any,
) -> None:
    """`facts` go into the manifest, and must include `classes`. For `side`, see `Source`.

    With `side`, `upright` stores photographs as a viewer shows them. Published datasets do without,
    since their usual loaders ignore a camera's rotation.
    """
    entries, offsets, crc32 = train + test, [0], 0
    with atomic(manifest.with_name("images.bin")) as scratch, scratch.open("wb") as file:
        for content, cropped in _contents(entries, side, upright, white or FULL, threads):
            facts["cropped"] = facts.get("cropped", 0) + cropped
            offsets.append(offsets[-1] + file.write(content))
            crc32 = zlib.crc32(content, crc32)
    labels, parts = np.array([(entry.label, entry.part) for entry in entries]).T
    is_test = np.arange(len(entries)) >= len(train)
    index = {"offsets": offsets, "labels": labels, "parts": parts, "is_test": is_test}
    names, sites = [entry.name for entry in entries], [entry.site for entry in entries]
    index |= {"sites": sites} if max(sites) >= 0 else {}
    steps = [entry.step for entry in entries]
    index |= {"steps": steps} if max(steps) >= 0 else {}
    _write_index(manifest, index | {"names": names}, facts | {"crc32": crc32, "white": white})


def _write_index(manifest: Path, index: dict[str, Any], facts: dict[str, Any]) -> None:
    FORMAT.write_arrays(manifest.with_name("index.npz"), index)
    labels, parts, is_test = index["labels"], index["parts"], index["is_test"]

    def sizes(rows: Any) -> dict[str, int]:
        tested = is_test[rows]
        counts = (len(np.unique(labels[rows])), (~tested).sum(), tested.sum())
        return dict(zip(("n_classes", "n_train", "n_test"), map(int, counts), strict=True))

    by_part = [sizes(parts == part) for part in range(parts.max() + 1)]
    FORMAT.write_json(manifest, {**facts, **sizes(slice(None)), "parts": by_part})


def _contents(
    entries: list[Entry], side: int | None, upright: bool, white: float, threads: int
) -> Iterator[tuple[bytes, bool]]:
    """Archives are read by this thread alone, and images decoded by a pool, a few at a time."""

    def convert(entry: Entry, encoded: bytes) -> tuple[bytes, bool]:
        try:
            # Even if only to fail now, and not hours into a run.
            image = _as_shown(encoded, white) if upright else _decode(encoded)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
            raise UserError(f"{entry.name} is not a readable image: {reason}") from error
        if not side:
            return encoded, False
        return _raw(image, side), min(image.size) > side and image.width != image.height

    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(entries), IN_FLIGHT):
            some = entries[start : start + IN_FLIGHT]
            yield from pool.map(convert, some, (entry.load() for entry in some))


def _raw(image: Image.Image, side: int) -> bytes:
    """Uncompressed PPM. A larger image is first resized and cropped exactly as open_clip does."""
    if (short := min(image.size)) > side:
        width, height = (int(side * length / short) for length in image.size)
        left, top = round((width - side) / 2), round((height - side) / 2)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
        image = image.crop((left, top, left + side, top + side))
    buffer = io.BytesIO()
    image.save(buffer, "PPM")
    return buffer.getvalue()


def _decode(encoded: bytes) -> Image.Image:
    return Image.open(io.BytesIO(encoded)).convert("RGB")


def _as_shown(encoded: bytes, white: float) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded)))
    if is_deep(image):  # `convert` would clip it
        image = eight_bits(image, white)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
