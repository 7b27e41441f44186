"""Small synthetic stand-ins for every dataset, in the official layouts.

No image is its own mirror image, so that a reader which turns or reorders pixels is noticed.
"""

import io
import pickle
import tarfile
import zipfile
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedduet.core.seeds import derive
from fedduet.data.source import png
from fedduet.data.sources import caltech101
from fedduet.data.sources.domainnet import DOMAINS

FOLDERS = ("cello", "cell_phone", "The_Eiffel_Tower", "t-shirt")
"""DomainNet's stand-in classes in label order, which is not their sorted order."""


def cifar100(folder: Path, train: int = 3, test: int = 2, meta: Any = None) -> Path:
    """Red is the label, and green the image's number. File names run against the stored order."""

    def split(count: int) -> dict[str, Any]:
        labels, numbers = np.tile(np.arange(100), count), np.repeat(np.arange(count)[::-1], 100)
        planes = np.stack([labels, numbers, 0 * labels], axis=1).repeat(1024, axis=1)
        planes[:, 2048:] = np.arange(1024) * 7 % 251
        names = [f"c{label}_{n:03}.png" for label, n in zip(labels, numbers, strict=True)]
        return {"data": planes.astype(np.uint8), "fine_labels": labels.tolist(), "filenames": names}

    meta = meta or {"fine_label_names": [f"thing_{i}" for i in range(100)]}
    parts = {"meta": meta, "train": split(train), "test": split(test)}
    files = {f"cifar-100-python/{name}": pickle.dumps(part, 2) for name, part in parts.items()}
    return _tar(folder / "cifar-100-python.tar.gz", files)


def cifar100_folders(folder: Path) -> None:
    """CIFAR-100 as class folders, with one image of noise in each."""
    for split in ("train", "test"):
        for name in ("aquarium_fish", *(f"thing_{i}" for i in range(99))):
            path = folder / "cifar" / split / name / f"{name}_{split}.png"
            path.parent.mkdir(parents=True)
            path.write_bytes(noise(split, name, size=(32, 32)))


def tiny_imagenet(folder: Path) -> Path:
    """Images are greyscale, with a corner at the level of their label. wnids.txt is not sorted."""
    wnids = [f"n{999 - label}" for label in range(200)]
    path = folder / "tiny-imagenet-200.zip"
    with zipfile.ZipFile(path, "w") as archive:

        def add(name: str, content: str | bytes) -> None:
            archive.writestr(f"tiny-imagenet-200/{name}", content)

        add("wnids.txt", "\n".join(wnids))
        add("words.txt", "".join(f"{w}\tfirst {w}, second\n" for w in sorted([*wnids, "n1"])))
        add("val/val_annotations.txt", "".join(f"v{w}.JPEG\t{w}\t0\t0\t9\t9\n" for w in wnids))
        for label, wnid in enumerate(wnids):
            add(f"train/{wnid}/images/{wnid}_0.JPEG", _marked(label))
            add(f"train/{wnid}/{wnid}_boxes.txt", "")
            add(f"val/images/v{wnid}.JPEG", _marked(label, mark=1))
    return path


def domainnet(folder: Path, count: int = 2) -> Path:
    """Red is 50 times the label, green 40 times the domain's number."""
    for part, domain in enumerate(DOMAINS):
        kind = "png" if domain == "quickdraw" else "jpg"
        lists: dict[str, list[str]] = {"train": [], "test": []}
        with zipfile.ZipFile(folder / f"{domain}.zip", "w") as archive:
            archive.writestr(f"{domain}/cello/in_no_list.jpg", "not an image")
            for (label, name), split, i in product(enumerate(FOLDERS), lists, range(count)):
                if (domain, split, name) != ("painting", "train", "t-shirt"):
                    image = _marked((50 * label, 40 * part, 0), mark=i)
                    member = f"{domain}/{name}/{split}_{i}.{kind}"
                    archive.writestr(member, image)
                    lists[split].append(f"{member} {label}\n")
        for split, lines in lists.items():
            (folder / f"{domain}_{split}.txt").write_text("".join(lines))
    return folder


def fine_grained(folder: Path) -> Path:
    """Flowers102, Oxford Pets, Food101, Caltech101 and DTD, as a few classes of noise."""
    from scipy.io import savemat  # slow to import

    flowers = {f"jpg/image_{n:05}.jpg": noise(n, size=(230, 260)) for n in range(1, 7)}
    _tar(folder / "102flowers.tgz", flowers)
    savemat(folder / "imagelabels.mat", {"labels": [[1, 2] * 3]})
    savemat(folder / "setid.mat", {"trnid": [[1, 2]], "valid": [[3, 4]], "tstid": [[5, 6]]})

    breeds, splits = ("Abyssinian", "great_dane"), ("trainval", "test")
    pets = {f"images/{breed}_{n}.jpg": noise(breed, n) for breed in breeds for n in (0, 1)}
    _tar(folder / "images.tar.gz", pets)
    lists = {
        f"annotations/{split}.txt": "".join(f"{b}_{n} {i} 1 1\n" for i, b in enumerate(breeds, 1))
        for n, split in enumerate(splits)
    }
    _tar(folder / "annotations.tar.gz", lists | {"annotations/trimaps/none.png": ""})

    def listed(images: str, lists: str, splits: tuple[str, ...], suffix: str) -> dict[str, Any]:
        names = {split: [f"{c}/{split}" for c in ("b_b", "a")] for split in splits}
        files: dict[str, Any] = {
            f"{images}/{name}.jpg": noise(images, name)
            for split_names in names.values()
            for name in split_names
        }
        texts = {
            s: "".join(f"{name}{suffix}\n" for name in split_names)
            for s, split_names in names.items()
        }
        return files | {f"{lists}/{split}.txt": text for split, text in texts.items()}

    food = listed("food-101/images", "food-101/meta", ("train", "test"), "")
    _tar(folder / "food-101.tar.gz", food)
    textures = listed("dtd/images", "dtd/labels", ("train1", "val1", "test1"), ".jpg")
    _tar(folder / "dtd-r1.0.1.tar.gz", textures)

    renamed = (name.replace(" ", "_") for name in caltech101.NAMES)
    kinds = product(("BACKGROUND_Google", "stop_sign", *renamed), range(32))
    objects = {f"101_ObjectCategories/{c}/image_{n:04}.jpg": noise(c, n) for c, n in kinds}
    inner = _tar(folder / "101_ObjectCategories.tar.gz", objects)
    with zipfile.ZipFile(folder / "caltech-101.zip", "w") as archive:
        archive.write(inner, f"caltech-101/{inner.name}")
    inner.unlink()
    return folder


def imagenet_r(folder: Path) -> Path:
    """ImageNet's first 200 classes, each with three images at the grey level of its label."""
    from timm.data import ImageNetInfo  # it imports torch

    files, lists = {}, {"train": ["data:"], "test": ["data:"]}
    for (label, wnid), n in product(enumerate(ImageNetInfo().label_names()[:200]), range(3)):
        member = f"imagenet-r/{wnid}/art_{n}.jpg"
        files[member] = _marked(label, n)
        lists["train" if n else "test"].insert(1, f"- data/{member}")
    _tar(folder / "imagenet-r.tar", files | {"imagenet-r/README.txt": b""})
    for split, lines in lists.items():
        (folder / f"imagenet-r_{split}.yaml").write_text("\n".join([*lines, "targets: []\n"]))
    return folder


def cub200(folder: Path) -> Path:
    """200 species, each with three images at the grey level of its label."""
    species = [f"{label + 1:03}.Kind_of_Bird{label}" for label in range(200)]
    images = [(label, n, f"{species[label]}/{n}.jpg") for label, n in product(range(200), range(3))]
    tables: dict[str, list[Any]] = {
        "classes": species,
        "images": [name for *_, name in images],
        "train_test_split": [int(n > 0) for _, n, _ in images],
    }
    files: dict[str, Any] = {f"images/{name}": _marked(label, n) for label, n, name in images}
    for table, values in tables.items():
        files[f"{table}.txt"] = "".join(f"{i} {value}\n" for i, value in enumerate(values, 1))
    return _tar(folder / "CUB_200_2011.tgz", {f"CUB_200_2011/{n}": v for n, v in files.items()})


def own_data(folder: Path) -> Path:
    """`classes/`, a folder for each of six classes, and `domains.csv`, which adds two domains."""
    rows = ["path,label,domain,client"]
    for name, n in product(("bus", "cat", "dog", "oak tree", "rose", "sea"), range(10)):
        path = folder / "classes" / name / f"{n}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(noise(name, n))
        rows.append(f"classes/{name}/{n}.png,{name},{'day' if n < 5 else 'night'},site {n % 2}")
    (folder / "domains.csv").write_text("\n".join(rows) + "\n")
    return folder


def noise(*purpose: int | str, size: tuple[int, int] = (20, 24)) -> bytes:
    pixels = derive(*purpose).integers(256, size=(4, 4, 3), dtype=np.uint8)
    image = io.BytesIO()
    Image.fromarray(pixels).resize(size).save(image, "PNG")
    return image.getvalue()


def _marked(colour: int | tuple[int, int, int], mark: int = 0) -> bytes:
    """One colour, but for a stroke that leaves the first pixel alone."""
    pixels = np.full((9, 12, *np.shape(colour)), colour, np.uint8)
    pixels[2 + mark, 3:8] += 128
    return png(pixels)


def _tar(path: Path, files: Mapping[str, str | bytes]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path
