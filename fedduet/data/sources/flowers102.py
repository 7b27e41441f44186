"""Flowers102 (Nilsback and Zisserman, "Automated Flower Classification over a Large Number of
Classes", 2008). The official training and validation images are both trained on, as in Table 7.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedduet.data.source import PHOTO_SIDE, Contents, Entry, Size, Source, official
from fedduet.data.tars import members

SOURCE = Source(
    label="Flowers102",
    size=Size(102, 2040, 6149, download_mb=345),
    side=PHOTO_SIDE,
    unpacked={"102flowers.tgz": ("jpg/image_0????.jpg",)},
    archives=official(
        "https://www.robots.ox.ac.uk/~vgg/data/flowers/102/",
        {
            "102flowers.tgz": "2d01ecc807db462958cfe3d92f57a8c252b4abd240eb955770201e45f783b246",
            "imagelabels.mat": "4903e94206bac23bf772aadf06451916df56b58fc483a62db32a97b82656651d",
            "setid.mat": "46b8678f91fd95d3c8f4feab80d271a6c834a1dd896fe29fd3e6ad9ce5c8dccd",
        },
    ),
)


@contextmanager
def read(images: Path, labels: Path, splits: Path) -> Iterator[Contents]:
    from scipy.io import loadmat  # both are slow to import, and planning needs only SOURCE
    from torchvision.datasets import Flowers102

    # Image numbers and class ids both count from 1.
    ids = dict(enumerate(loadmat(str(labels))["labels"][0].tolist(), start=1))
    train, valid, test = (loadmat(str(splits))[s][0].tolist() for s in ("trnid", "valid", "tstid"))
    present = sorted({ids[number] for number in train + valid + test})
    with members(images) as files:

        def entry(number: int) -> Entry:
            name = f"jpg/image_{number:05}.jpg"
            return Entry(name, present.index(ids[number]), files[name])

        names = [Flowers102.classes[i - 1].rstrip("?") for i in present]
        yield Contents(names, map(entry, train + valid), map(entry, test))
