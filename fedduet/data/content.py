"""Identifying a dataset by its content, whatever holds it."""

import hashlib
import io
import json
import sys
from importlib import import_module
from pathlib import Path

from PIL import Image

from fedduet.core.files import remembered, sha256_of_all
from fedduet.data.source import PACKAGE, Contents
from fedduet.data.tars import files_below


def content_digest(contents: Contents) -> str:
    """Of the class names, and of each image's split, label, file name and pixels.

    A JPEG counts by its bytes, since decoders differ in their rounding.
    """
    digest = hashlib.sha256(json.dumps(contents.classes).encode())
    for split, entries in (("train", contents.train), ("test", contents.test)):
        for entry in sorted(entries, key=lambda entry: (entry.part, entry.label, entry.name)):
            encoded = entry.load()
            image = Image.open(io.BytesIO(encoded))
            facts = [split, entry.part, int(entry.label), entry.name, image.size]
            digest.update(json.dumps(facts).encode())
            digest.update(encoded if image.format == "JPEG" else image.convert("RGB").tobytes())
    return digest.hexdigest()


def folder_digest(folder: Path) -> str:
    """Of the names and bytes of the files in an unpacked archive."""
    files = files_below(folder)
    return hashlib.sha256(ascii([list(files), sha256_of_all(files.values())]).encode()).hexdigest()


def copy_digest(name: str, folder: Path) -> str:
    """The `content_digest` of an unpacked copy, remembered until one of its files changes."""

    def compute() -> str:
        print(f"fedduet: checking the images in {folder}, once.", file=sys.stderr)
        with import_module(f"{PACKAGE}.{name}").read(folder) as contents:
            return content_digest(contents)

    files = files_below(folder).values()
    return remembered(files, "content", compute)
