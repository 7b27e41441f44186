"""ImageNet-R (Hendrycks et al., "The Many Faces of Robustness", 2021): renditions of 200 classes.

It has no official split. Continual learning uses the 24,000 and 6,000 images that CODA-Prompt
(Smith et al., 2023) lists. Labels follow the sorted WordNet ids, and names are CLIP's for ImageNet.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from fedduet.data.source import PHOTO_SIDE, Contents, Size, Source, by_folder, official
from fedduet.data.stream import reordered
from fedduet.data.tars import members

LISTS = (
    "https://raw.githubusercontent.com/GT-RIPL/CODA-Prompt/"
    "6417d4f68754be68b697c7ca2323ee61e791e1a3/dataloaders/splits/"
)
SOURCE = Source(
    label="ImageNet-R",
    size=Size(200, 24_000, 6_000, download_mb=2193),
    side=PHOTO_SIDE,
    class_order=tuple(reordered(range(200), 1993)),
    unpacked={"imagenet-r.tar": ("imagenet-r/n01443537",)},
    archives=official(
        "https://people.eecs.berkeley.edu/~hendrycks/",
        {"imagenet-r.tar": "18c6bf493b39a0d975d48e587437f562caab9c52ae6327dcfa9dd8eb54aa1b52"},
    )
    + official(
        LISTS,
        {
            "imagenet-r_train.yaml": (
                "6bcaa14ca9359915ac3a44c48ae71388146385686eb15da79a37844421a0b845"
            ),
            "imagenet-r_test.yaml": (
                "57275ac242d68983a4f39ccb81ec34f48b1bd920b9cd79e6e8040d7c042db02a"
            ),
        },
    ),
)


@contextmanager
def read(images: Path, *lists: Path) -> Iterator[Contents]:
    from open_clip import IMAGENET_CLASSNAMES  # both import torch, and planning needs only SOURCE
    from timm.data import ImageNetInfo

    names = dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))
    splits = (
        [
            name.removeprefix("data/imagenet-r/")
            for name in yaml.safe_load(path.read_bytes())["data"]
        ]
        for path in lists
    )
    with members(images) as files:
        contents = by_folder(files, "imagenet-r/{}", *splits)
        yield contents._replace(classes=[names[wnid] for wnid in contents.classes])
