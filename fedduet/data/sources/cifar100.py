"""CIFAR-100 (Krizhevsky, "Learning Multiple Layers of Features from Tiny Images", 2009)."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedduet.data.jobs import Archive
from fedduet.data.source import Contents, Entry, Size, Source, png
from fedduet.data.tars import members

# fmt: off
CLASS_ORDER = (
    87, 0, 52, 58, 44, 91, 68, 97, 51, 15, 94, 92, 10, 72, 49, 78, 61, 14, 8, 86, 84, 96, 18, 24,
    32, 45, 88, 11, 4, 67, 69, 66, 77, 47, 79, 93, 29, 50, 57, 83, 17, 81, 41, 12, 37, 59, 25, 20,
    80, 73, 1, 28, 6, 46, 62, 82, 53, 9, 31, 75, 38, 63, 33, 74, 27, 22, 36, 3, 16, 21, 60, 19, 70,
    90, 89, 43, 5, 42, 65, 76, 40, 30, 23, 85, 2, 95, 56, 48, 71, 64, 98, 13, 99, 7, 34, 55, 54, 26,
    35, 39,
)
# fmt: on

SOURCE = Source(
    label="CIFAR-100",
    size=Size(100, 50_000, 10_000, download_mb=169, image_kb=2.4),
    archives=(
        Archive(
            name="cifar-100-python.tar.gz",
            sha256="85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
            urls=(
                "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
                "https://cave.cs.toronto.edu/kriz/cifar-100-python.tar.gz",
                "https://dataset.bj.bcebos.com/cifar/cifar-100-python.tar.gz",  # PaddlePaddle's
            ),
        ),
    ),
    class_order=CLASS_ORDER,
    unpacked={"cifar-100-python.tar.gz": ("cifar-100-python/meta", "*/train/aquarium_fish/*.png")},
    content="4981f88c18ba5b1826590408b0b96d83d9e4b216d2a6894a87aaf6cdea42e45e",
)


class _ArraysOnly(pickle.Unpickler):
    """A pickle can run code, and `verify=false` admits archives of any origin."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if f"{module}.{name}" not in (
            "numpy.ndarray",
            "numpy.dtype",
            "numpy._core.multiarray._reconstruct",
            "numpy._core.numeric._frombuffer",
            "_codecs.encode",
        ):
            raise ValueError(f"it refers to {module}.{name}, and should hold only arrays")
        return super().find_class(module, name)


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    """The archive, the folder that it unpacks to, or train/CLASS/*.png and test/CLASS/*.png."""
    if (path / "train").is_dir():
        yield _class_folders(path)
        return
    with members(path) as files:
        parts = ("meta", "train", "test")
        meta, train, test = (_load(files[f"cifar-100-python/{part}"]()) for part in parts)
    classes = [name.replace("_", " ") for name in meta["fine_label_names"]]
    yield Contents(classes, _entries(train), _entries(test))


def _class_folders(top: Path) -> Contents:
    """The official labels follow the sorted class names."""
    names = sorted(folder.name for folder in (top / "train").glob("[!.]*") if folder.is_dir())

    def load(path: Path) -> bytes:
        with Image.open(path) as image:
            return png(np.asarray(image.convert("RGB")))

    def entries(split: str) -> Iterator[Entry]:
        for label, name in enumerate(names):
            for path in (top / split / name).glob("[!.]*.png"):
                yield Entry(path.name, label, partial(load, path))

    return Contents([name.replace("_", " ") for name in names], entries("train"), entries("test"))


def _load(content: bytes) -> dict[str, Any]:
    return _ArraysOnly(io.BytesIO(content), encoding="latin1").load()


def _entries(split: dict[str, Any]) -> Iterator[Entry]:
    images = split["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    for name, label, image in zip(split["filenames"], split["fine_labels"], images, strict=True):
        yield Entry(name, label, partial(png, image))
