"""What a module in `fedduet.data.sources` declares and returns."""

import importlib
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np
from PIL import Image

from fedduet.data.jobs import Archive
from fedduet.errors import UserError, unknown
from fedduet.source_code import submodules

PACKAGE = "fedduet.data.sources"


@dataclass(frozen=True)
class Source:
    label: str
    archives: tuple[Archive, ...]
    """The official files. `read` takes one path for each."""
    class_order: tuple[int, ...]
    """The order in which classes arrive. It does not follow the seed."""


class Entry(NamedTuple):
    """One image. `load` returns its encoded bytes, and is called only if the image is kept."""

    name: str
    label: int
    load: Callable[[], bytes]


class Contents(NamedTuple):
    classes: list[str]
    train: Iterable[Entry]
    test: Iterable[Entry]


def source_module(name: str) -> ModuleType:
    if name not in (known := submodules(PACKAGE)):
        raise UserError(unknown("dataset", name, known))
    return importlib.import_module(f"{PACKAGE}.{name}")


def source(name: str) -> Source:
    return source_module(name).SOURCE


def png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
