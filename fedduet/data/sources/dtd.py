"""DTD (Cimpoi, Maji, Kokkinos, Mohamed and Vedaldi, "Describing Textures in the Wild", 2014).

The first of its ten partitions. Training and validation images are both trained on, as in Table 7.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedduet.data.source import PHOTO_SIDE, Contents, Size, Source, by_folder, official
from fedduet.data.tars import lines, members

SOURCE = Source(
    label="DTD",
    size=Size(47, 3760, 1880, download_mb=625),
    side=PHOTO_SIDE,
    unpacked={"dtd-r1.0.1.tar.gz": ("dtd/labels/train1.txt",)},
    archives=official(
        "https://www.robots.ox.ac.uk/~vgg/data/dtd/download/",
        {
            "dtd-r1.0.1.tar.gz": "e42855a52a4950a3b59612834602aa253914755c95b0cff9ead6d07395f8e205",
        },
        "https://thor.robots.ox.ac.uk/dtd/",
    ),
)


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    with members(path) as files:
        train, val, test = (
            lines(files[f"dtd/labels/{s}1.txt"]()) for s in ("train", "val", "test")
        )
        yield by_folder(files, "dtd/images/{}", train + val, test)
