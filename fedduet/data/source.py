"""What a module in `fedduet.data.sources` declares and returns."""

import importlib
import io
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from fedduet.core.errors import UserError, unknown
from fedduet.core.source_code import submodules
from fedduet.data.jobs import Archive, Data
from fedduet.data.stream import Stream
from fedduet.data.tars import Members

PACKAGE = "fedduet.data.sources"
PHOTO_SIDE = 224
"""The input of the paper's backbone."""


class Size(NamedTuple):
    """Of the official distribution, for estimates before anything is downloaded."""

    classes: int
    train: int
    test: int
    download_mb: int = 0
    image_kb: float = 3 * PHOTO_SIDE**2 / 1000
    """Of one prepared image."""


@dataclass(frozen=True)
class Source:
    label: str
    size: Size
    archives: tuple[Archive, ...]
    """The official files. `read` takes one path for each."""
    class_order: tuple[int, ...] = ()
    """The order in which classes arrive, if not that of their labels. No seed changes it."""
    stream: Stream = "class"
    parts: Mapping[str, str] = field(default_factory=dict)
    """In the other streams each task is a part, a domain or a dataset: labels by name, in order."""
    side: int | None = None
    """Store decoded pixels, larger images cut down to this square. None keeps the files' bytes."""
    unpacked: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By an archive's name, patterns FOLDER/FILE by which to know the folder that it unpacks to."""
    content: str | None = None
    """The `content_digest` of the official dataset, if it is known."""


class Entry(NamedTuple):
    """One image. `load` returns its encoded bytes, and is called only if the image is kept."""

    name: str
    label: int
    load: Callable[[], bytes]
    part: int = 0
    site: int = -1
    """The client that holds it, if the dataset says so."""
    step: int = -1
    """When it arrives, likewise."""


class Contents(NamedTuple):
    classes: list[str]
    train: Iterable[Entry]
    test: Iterable[Entry]
    white: float | None = None
    """The value that is white in images of more than 8 bits."""


@cache
def source(name: str) -> Source:
    if name not in (known := submodules(PACKAGE)):
        raise UserError(unknown("dataset", name, known))
    return importlib.import_module(f"{PACKAGE}.{name}").SOURCE


def source_of(data: Data) -> Source:
    if (own := data.own) is None:
        return source(data.name)
    size, domains = Size(*own.sizes), {domain: domain for domain in own.domains}
    label = data.label or own.label
    if domains:
        return Source(label, size, (), stream="domain", parts=domains, side=PHOTO_SIDE)
    return Source(label, size, (), tuple(range(size.classes)), side=PHOTO_SIDE)


def official(base: str, checksums: Mapping[str, str], *mirrors: str) -> tuple[Archive, ...]:
    """Archives from their paths below `base`, and their checksums."""
    return tuple(
        Archive(
            name=path.rpartition("/")[2],
            sha256=checksum,
            urls=tuple(site + path for site in (base, *mirrors)),
        )
        for path, checksum in checksums.items()
    )


def by_folder(members: Members, pattern: str, *splits: Iterable[str]) -> Contents:
    """Train and test images from lists of CLASS/FILE. Labels follow the sorted class names."""
    train, test = (list(split) for split in splits)
    folders = sorted({name.partition("/")[0] for name in train + test})
    labels = {folder: label for label, folder in enumerate(folders)}

    def entries(names: list[str]) -> list[Entry]:
        return [Entry(n, labels[n.partition("/")[0]], members[pattern.format(n)]) for n in names]

    return Contents([folder.replace("_", " ") for folder in folders], entries(train), entries(test))


def png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
