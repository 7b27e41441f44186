"""Tiny-ImageNet (Le and Yang, Stanford CS231n, 2015; images from ImageNet, Deng et al., 2009).

The official test images have no labels, so `val` is the test set. A class's label is its line in
wnids.txt, which is not sorted, and its name is its first synonym in words.txt.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedduet.data.jobs import Archive
from fedduet.data.source import Contents, Entry, Size, Source
from fedduet.data.tars import members

# fmt: off
CLASS_ORDER = (
    131, 181, 22, 172, 144, 92, 97, 187, 58, 93, 6, 70, 106, 68, 153, 168, 179, 199, 29, 46, 9, 142,
    134, 88, 193, 110, 26, 32, 117, 112, 17, 39, 166, 13, 94, 138, 109, 147, 51, 101, 59, 188, 116,
    5, 170, 99, 100, 167, 180, 146, 65, 1, 104, 43, 38, 184, 123, 171, 137, 162, 71, 44, 95, 174,
    12, 7, 54, 152, 21, 47, 28, 176, 34, 2, 132, 118, 42, 189, 150, 14, 165, 41, 192, 45, 82, 128,
    63, 57, 197, 160, 53, 75, 108, 135, 121, 159, 183, 67, 169, 50, 87, 69, 89, 196, 115, 19, 148,
    96, 86, 11, 8, 60, 33, 173, 78, 4, 119, 105, 182, 127, 177, 30, 186, 40, 49, 178, 76, 157, 161,
    73, 164, 151, 31, 74, 191, 27, 125, 198, 81, 20, 155, 114, 139, 36, 61, 56, 145, 48, 16, 83, 62,
    85, 126, 0, 102, 23, 3, 140, 15, 195, 133, 113, 190, 141, 52, 163, 156, 80, 111, 90, 175, 143,
    120, 84, 18, 25, 79, 37, 154, 136, 64, 158, 24, 185, 72, 35, 129, 55, 149, 91, 122, 77, 103,
    124, 130, 66, 10, 107, 194, 98,
)
# fmt: on

SOURCE = Source(
    label="Tiny-ImageNet",
    size=Size(200, 100_000, 10_000, download_mb=248, image_kb=2),
    archives=(
        Archive(
            name="tiny-imagenet-200.zip",
            sha256="6198c8ae015e2b3e007c7841da39ec069199b9aa3bfa943a462022fe5e43c821",
            urls=(
                "https://cs231n.stanford.edu/tiny-imagenet-200.zip",
                "https://image-net.org/data/tiny-imagenet-200.zip",
            ),
        ),
    ),
    class_order=CLASS_ORDER,
    unpacked={"tiny-imagenet-200.zip": ("tiny-imagenet-200/wnids.txt",)},
    content="92d49f81c39a6ccc445deecc4d40f49c77ad7e7466eec407644d80449f0342c3",
)

TOP = "tiny-imagenet-200/"


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    with members(path) as files:

        def table(name: str) -> list[list[str]]:
            lines = files[TOP + name]().decode("utf-8-sig").splitlines()
            return [line.strip().split("\t") for line in lines if line.strip()]

        labels = {row[0]: label for label, row in enumerate(table("wnids.txt"))}
        words = {row[0]: row[1].split(",")[0] for row in table("words.txt")}

        def entry(member: str, wnid: str) -> Entry:
            return Entry(member.rpartition("/")[2], labels[wnid], files[member])

        train = [
            entry(member, member.split("/")[2])
            for member in files
            if member.startswith(TOP + "train/") and member.endswith(".JPEG") and "/." not in member
        ]
        test = [
            entry(f"{TOP}val/images/{row[0]}", row[1]) for row in table("val/val_annotations.txt")
        ]
        yield Contents([words[wnid] for wnid in labels], train, test)
