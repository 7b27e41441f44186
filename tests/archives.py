"""Small archives in the official layouts."""

import io
import pickle
import tarfile
import zipfile
from itertools import product

import numpy as np
from PIL import Image

from fedduet.data.sources.domainnet import DOMAINS


def cifar100(folder, train=3, test=2, meta=None):
    """Red is the label, green the image's number. File names run against the stored order."""

    def split(count):
        labels, numbers = np.tile(np.arange(100), count), np.repeat(np.arange(count)[::-1], 100)
        planes = np.stack([labels, numbers, 0 * labels], axis=1).repeat(1024, axis=1)
        names = [f"c{label}_{n:03}.png" for label, n in zip(labels, numbers, strict=True)]
        return {"data": planes.astype(np.uint8), "fine_labels": labels.tolist(), "filenames": names}

    meta = meta or {"fine_label_names": [f"thing_{i}" for i in range(100)]}
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path := folder / "cifar-100-python.tar.gz", "w:gz") as archive:
        for name, content in {"meta": meta, "train": split(train), "test": split(test)}.items():
            member, data = tarfile.TarInfo(f"cifar-100-python/{name}"), pickle.dumps(content, 2)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def tiny_imagenet(folder):
    """Images are greyscale, at the level of their label. wnids.txt is not sorted."""
    wnids = [f"n{999 - label}" for label in range(200)]
    with zipfile.ZipFile(path := folder / "tiny-imagenet-200.zip", "w") as archive:

        def add(name, content):
            archive.writestr(f"tiny-imagenet-200/{name}", content)

        add("wnids.txt", "\n".join(wnids))
        add("words.txt", "".join(f"{w}\tfirst {w}, second\n" for w in sorted([*wnids, "n1"])))
        add("val/val_annotations.txt", "".join(f"v{w}.JPEG\t{w}\t0\t0\t9\t9\n" for w in wnids))
        for label, wnid in enumerate(wnids):
            Image.new("L", (64, 64), label).save(image := io.BytesIO(), "JPEG", quality=100)
            add(f"train/{wnid}/images/{wnid}_0.JPEG", image.getvalue())
            add(f"train/{wnid}/{wnid}_boxes.txt", "")
            add(f"val/images/v{wnid}.JPEG", image.getvalue())
    return path


FOLDERS = ("cello", "cell_phone", "The_Eiffel_Tower", "t-shirt")
"""In label order, which is not their sorted order."""


def domainnet(folder, count=2, size=(12, 9)):
    """A synthetic stand-in. Red is 50 times the label, green 40 times the domain's number."""
    for part, domain in enumerate(DOMAINS):
        kind, lists = "png" if domain == "quickdraw" else "jpg", {"train": [], "test": []}
        with zipfile.ZipFile(folder / f"{domain}.zip", "w") as archive:
            archive.writestr(f"{domain}/cello/in_no_list.jpg", "not an image")
            for (label, name), split, i in product(enumerate(FOLDERS), lists, range(count)):
                if (domain, split, name) != ("painting", "train", "t-shirt"):
                    image = io.BytesIO()
                    Image.new("RGB", size, (50 * label, 40 * part, 0)).save(image, "PNG")
                    archive.writestr(
                        member := f"{domain}/{name}/{split}_{i}.{kind}", image.getvalue()
                    )
                    lists[split].append(f"{member} {label}\n")
        for split, lines in lists.items():
            (folder / f"{domain}_{split}.txt").write_text("".join(lines))
    return folder
