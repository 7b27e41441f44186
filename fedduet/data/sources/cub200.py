"""CUB-200-2011 (Wah, Branson, Welinder, Perona and Belongie, 2011), with its official split."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedduet.data.source import PHOTO_SIDE, Contents, Size, Source, by_folder, official
from fedduet.data.stream import reordered
from fedduet.data.tars import lines, members

SOURCE = Source(
    label="CUB-200",
    size=Size(200, 5994, 5794, download_mb=1151),
    side=PHOTO_SIDE,
    class_order=tuple(reordered(range(200), 1993)),
    unpacked={"CUB_200_2011.tgz": ("CUB_200_2011/train_test_split.txt",)},
    archives=official(
        "https://data.caltech.edu/records/65de6-vp158/files/",
        {"CUB_200_2011.tgz": "0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081"},
    ),
)


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    with members(path) as files:
        images, trained = (
            dict(line.split() for line in lines(files[f"CUB_200_2011/{table}.txt"]()))
            for table in ("images", "train_test_split")
        )
        splits = ([name for i, name in images.items() if trained[i] == flag] for flag in "10")
        contents = by_folder(files, "CUB_200_2011/images/{}", *splits)
        # A folder is called as in 001.Black_footed_Albatross.
        yield contents._replace(classes=[name.partition(".")[2] for name in contents.classes])
