"""Reading archives without unpacking them."""

import gzip
import posixpath
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

Members = dict[str, Callable[[], bytes]]
"""For each file's name, a function that reads it."""


@contextmanager
def members(compressed: Path | IO[bytes]) -> Iterator[Members]:
    """gzip cannot seek, so the tar is first inflated into one temporary file. No member is ever
    written under its own name."""
    with tempfile.TemporaryFile() as plain:
        with gzip.open(compressed) as stream:
            shutil.copyfileobj(stream, plain)
        plain.seek(0)

        def read(member: tarfile.TarInfo) -> bytes:
            plain.seek(member.offset_data)
            return plain.read(member.size)

        with tarfile.open(fileobj=plain) as archive:
            refuse_escapes(archive)
            yield {m.name.removeprefix("./"): partial(read, m) for m in archive if m.isfile()}


def refuse_escapes(archive: tarfile.TarFile | zipfile.ZipFile) -> None:
    """Nothing is unpacked, but no honest copy of a dataset points outside its own folder."""
    if isinstance(archive, zipfile.ZipFile):
        places = [(name, name) for name in archive.namelist()]
    else:
        places = [(member.name, member.name) for member in archive]
        for link in (member for member in archive if member.linkname):
            start = posixpath.dirname(link.name) if link.issym() else ""
            places.append((link.name, posixpath.join(start, link.linkname)))
    for name, place in places:
        if re.match(r"/|\.\.(/|$)|\w:", posixpath.normpath(place.replace("\\", "/"))):
            raise ValueError(f"its member {name} leaves the archive's folder")


def lines(content: bytes) -> list[str]:
    """The lines of a list file, without blank ones and comments."""
    stripped = (line.strip() for line in content.decode("utf-8-sig").splitlines())
    return [line for line in stripped if line and not line.startswith("#")]
