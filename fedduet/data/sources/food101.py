"""Food101 (Bossard, Guillaumin and Van Gool, "Food-101: Mining Discriminative Components with
Random Forests", 2014).
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedduet.data.source import PHOTO_SIDE, Contents, Size, Source, by_folder, official
from fedduet.data.tars import lines, members

SOURCE = Source(
    label="Food101",
    size=Size(101, 75_750, 25_250, download_mb=4996),
    side=PHOTO_SIDE,
    unpacked={"food-101.tar.gz": ("food-101/meta/train.txt",)},
    archives=official(
        "https://data.vision.ee.ethz.ch/cvl/",
        {
            "food-101.tar.gz": "d97d15e438b7f4498f96086a4f7e2fa42a32f2712e87d3295441b2b6314053a4",
        },
        "http://data.vision.ee.ethz.ch/cvl/",
    ),
)


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    with members(path) as files:
        train, test = (lines(files[f"food-101/meta/{split}.txt"]()) for split in ("train", "test"))
        yield by_folder(files, "food-101/images/{}.jpg", train, test)
