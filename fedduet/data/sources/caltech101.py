"""Caltech101 (Fei-Fei, Fergus and Perona, "Learning Generative Visual Models from Few Training
Examples", 2004), without its background class.

It has no official split. 30 images a class are drawn for training, the same ones for every seed.
"""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from fedduet.core.seeds import derive
from fedduet.data.source import PHOTO_SIDE, Contents, Size, Source, by_folder, official
from fedduet.data.tars import members

SOURCE = Source(
    label="Caltech101",
    size=Size(101, 3030, 5647, download_mb=137),
    side=PHOTO_SIDE,
    unpacked={"caltech-101.zip": ("101_ObjectCategories/Faces",)},
    archives=official(
        "https://data.caltech.edu/records/mzrjq-6wc02/files/",
        {
            "caltech-101.zip": "331234750fc7f77520e50d9565e8b6907b03565e30320da1401130db08c61f91",
        },
    ),
)

TOP, TRAINING = "101_ObjectCategories", 30
NAMES = {
    "Faces": "off-center face",
    "Faces easy": "centered face",
    "Leopards": "leopard",
    "Motorbikes": "motorbike",
    "airplanes": "airplane",
    "car side": "side of a car",
    "cougar body": "body of a cougar cat",
    "cougar face": "face of a cougar cat",
    "crocodile head": "head of a crocodile",
    "flamingo head": "head of a flamingo",
    "snoopy": "snoopy (cartoon beagle)",
    "yin yang": "yin and yang symbol",
}
"""Where the names in CLIP's own evaluation differ from the folders'."""


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    with ExitStack() as stack:
        inner: Path | IO[bytes] = path
        if not path.is_dir():
            outer = stack.enter_context(zipfile.ZipFile(path))
            inner = stack.enter_context(outer.open(f"caltech-101/{TOP}.tar.gz"))
        files = stack.enter_context(members(inner))
        folders = defaultdict(list)
        for name in sorted(files):
            found = re.fullmatch(rf"{TOP}/(([^/]+)/image_\d+\.jpg)", name)
            if found and found[2] != "BACKGROUND_Google":
                folders[found[2]].append(found[1])
        drawn = [
            derive("caltech101", f).permutation(images).tolist() for f, images in folders.items()
        ]
        train = (name for images in drawn for name in images[:TRAINING])
        test = (name for images in drawn for name in images[TRAINING:])
        contents = by_folder(files, TOP + "/{}", train, test)
        yield contents._replace(classes=[NAMES.get(n, n) for n in contents.classes])
