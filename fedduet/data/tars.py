"""Reading archives without unpacking them."""

import gzip
import os
import posixpath
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import IO

Members = dict[str, Callable[[], bytes]]
"""For each file's name, a function that reads it."""
_SCRATCH: ContextVar[Path | None] = ContextVar("scratch", default=None)


@contextmanager
def inflating_in(folder: Path) -> Iterator[None]:
    """In place of $TMPDIR, which on a cluster's node is often too small for a dataset."""
    folder.mkdir(parents=True, exist_ok=True)
    token = _SCRATCH.set(folder)
    try:
        yield
    finally:
        _SCRATCH.reset(token)


@contextmanager
def members(compressed: Path | IO[bytes]) -> Iterator[Members]:
    """Of a zip, a tar, a tar.gz, or the top folder that one was unpacked to.

    gzip cannot seek, so a tar.gz is first inflated into one temporary file. No member is ever
    written under its own name.
    """
    if isinstance(compressed, Path) and compressed.is_dir():
        files = files_below(compressed)
        yield {f"{compressed.name}/{name}": path.read_bytes for name, path in files.items()}
        return
    if isinstance(compressed, Path) and compressed.suffix == ".zip":
        with zipfile.ZipFile(compressed) as zipped:
            yield {name: partial(zipped.read, name) for name in zipped.namelist()}
        return
    with ExitStack() as stack:
        if isinstance(compressed, Path) and compressed.suffix == ".tar":
            plain: IO[bytes] = stack.enter_context(compressed.open("rb"))
        else:
            plain = stack.enter_context(tempfile.TemporaryFile(dir=_SCRATCH.get()))
            with gzip.open(compressed) as stream:
                shutil.copyfileobj(stream, plain)
            plain.seek(0)

        def read(member: tarfile.TarInfo) -> bytes:
            plain.seek(member.offset_data)
            return plain.read(member.size)

        with tarfile.open(fileobj=plain) as archive:
            refuse_escapes(archive)
            yield {m.name.removeprefix("./"): partial(read, m) for m in archive if m.isfile()}


def files_below(folder: Path) -> dict[str, Path]:
    """By their sorted names within it, without the hidden files that systems leave."""
    found = {}
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        start = Path(parent).relative_to(folder).as_posix() + "/"
        for name in files:
            if not name.startswith(".") and name != "Thumbs.db":
                found[start.removeprefix("./") + name] = Path(parent, name)
    return dict(sorted(found.items()))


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
