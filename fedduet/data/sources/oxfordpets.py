"""Oxford-IIIT Pets (Parkhi, Vedaldi, Zisserman and Jawahar, "Cats and Dogs", 2012).

The lists decide which files are images. A few named .jpg are PNG or GIF files.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedduet.data.source import PHOTO_SIDE, Contents, Entry, Size, Source, official
from fedduet.data.tars import lines, members

SOURCE = Source(
    label="Oxford Pets",
    size=Size(37, 3680, 3669, download_mb=811),
    side=PHOTO_SIDE,
    unpacked={
        "images.tar.gz": ("images/Abyssinian_*.jpg",),
        "annotations.tar.gz": ("annotations/trimaps",),
    },
    archives=official(
        "https://thor.robots.ox.ac.uk/~vgg/data/pets/",
        {
            "images.tar.gz": "67195c5e1c01f1ab5f9b6a5d22b8c27a580d896ece458917e61d459337fa318d",
            "annotations.tar.gz": (
                "52425fb6de5c424942b7626b428656fcbd798db970a937df61750c0f1d358e91"
            ),
        },
        "https://www.robots.ox.ac.uk/~vgg/data/pets/data/",
    ),
)


@contextmanager
def read(images: Path, annotations: Path) -> Iterator[Contents]:
    with members(annotations) as files:
        lists = (lines(files[f"annotations/{split}.txt"]()) for split in ("trainval", "test"))
        train, test = ([line.split()[:2] for line in listed] for listed in lists)
    breeds = {int(number): stem.rpartition("_")[0] for stem, number in train + test}
    ids = sorted(breeds)
    with members(images) as files:

        def entries(split: list[list[str]]) -> list[Entry]:
            return [
                Entry(stem, ids.index(int(n)), files[f"images/{stem}.jpg"]) for stem, n in split
            ]

        yield Contents([breeds[i].replace("_", " ") for i in ids], entries(train), entries(test))
