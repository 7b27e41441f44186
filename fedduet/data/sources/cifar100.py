"""CIFAR-100 (Krizhevsky, "Learning Multiple Layers of Features from Tiny Images", 2009)."""

import pickle
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fedduet.data.jobs import Archive
from fedduet.data.source import Contents, Entry, Size, Source, png
from fedduet.data.tars import refuse_escapes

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
            ),
        ),
    ),
    class_order=CLASS_ORDER,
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
    with tarfile.open(path) as archive:
        refuse_escapes(archive)
        meta, train, test = (_load(archive, part) for part in ("meta", "train", "test"))
    classes = [name.replace("_", " ") for name in meta["fine_label_names"]]
    yield Contents(classes, _entries(train), _entries(test))


def _load(archive: tarfile.TarFile, part: str) -> dict[str, Any]:
    file = archive.extractfile(f"cifar-100-python/{part}")
    if file is None:
        raise ValueError(f"its member {part} is not a file")
    return _ArraysOnly(file, encoding="latin1").load()


def _entries(split: dict[str, Any]) -> Iterator[Entry]:
    images = split["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    for name, label, image in zip(split["filenames"], split["fine_labels"], images, strict=True):
        yield Entry(name, label, partial(png, image))
