"""Atomic writes, checksums, and the version stamp that every stored format carries."""

import errno
import fcntl
import hashlib
import json
import os
import reprlib
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs
from numpy.lib.npyio import NpzFile

from fedduet.core.errors import Damaged, Newer, UserError

SCRATCH = ".*.part"
"""The files that `atomic` writes before it puts them in place."""


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except OSError as error:
        raise naming(error, path) from None
    finally:
        scratch.unlink(missing_ok=True)


def naming(error: OSError, path: Path) -> OSError:
    """A failed write, as on a full disk, does not say which file it was."""
    if error.errno and not error.filename:
        error.filename = str(path)
    return error


def remove_scratch(folder: Path) -> None:
    """Remove what a killed process was writing."""
    for scratch in folder.glob(SCRATCH):
        scratch.unlink(missing_ok=True)


def user_path(text: str | Path) -> Path:
    """With ~ expanded. Text that no file system would take is refused."""
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            path = Path(text).expanduser()
            path.stat()
    except (OSError, RuntimeError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UserError(f"{reprlib.repr(str(text))} cannot be a path here: {reason}") from None
    return path


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_of_all(paths: Iterable[Path]) -> str:
    return hashlib.sha256("".join(map(sha256, paths)).encode()).hexdigest()


def cache_folder() -> Path:
    """The user's cache. Whatever is removed from it is only computed again."""
    return platformdirs.user_cache_path("fedduet")


def remembered(paths: Iterable[Path], kind: str, compute: Callable[[], str]) -> str:
    """`compute()`, cached until the size or times of one of `paths` change."""
    stamp = hashlib.sha256(kind.encode())
    for path in paths:
        stat = path.stat()
        times = f"{stat.st_mtime_ns} {stat.st_ctime_ns}"
        stamp.update(os.fsencode(f"{path.absolute()} {stat.st_ino} {stat.st_size} {times}\0"))
    entry = cache_folder() / "checksums" / stamp.hexdigest()
    if entry.exists():
        return entry.read_text()
    value = compute()
    with suppress(OSError):  # under a read-only home it is computed each time
        write_text(entry, value)
    return value


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for other holders. The system frees the lock however its process ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:  # some cluster file systems are mounted without locks
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield


def is_locked(path: Path) -> bool:
    with path.open("a") as file, suppress(OSError):  # a file system may have no locks
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Format(NamedTuple):
    """A kind of stored file, in JSON or npz, at the version that this release writes.

    Every earlier version is read too.
    """

    name: str
    version: int

    def stamp(self) -> dict[str, Any]:
        return {"format": self.name, "version": self.version}

    def write_json(self, path: Path, content: Mapping[str, Any]) -> None:
        write_text(path, json.dumps({**self.stamp(), **content}, indent=1, allow_nan=False) + "\n")

    def read_json(self, path: Path) -> dict[str, Any]:
        with self.reading(path):
            return self.check(path, dict(json.loads(path.read_text(encoding="utf-8"))))

    def write_arrays(self, path: Path, arrays: Mapping[str, Any], compressed: bool = False) -> None:
        with atomic(path) as scratch, scratch.open("wb") as file:
            (np.savez_compressed if compressed else np.savez)(file, **self.stamp(), **arrays)

    def read_arrays(self, path: Path, *names: str, prefix: str = "") -> dict[str, np.ndarray]:
        """The arrays called `names`, or all whose names start with `prefix`."""
        with self.reading(path), path.open("rb") as file, NpzFile(file) as stored:
            self.check(path, {name: stored[name].item() for name in ("format", "version")})
            wanted = names or [name for name in stored if name not in ("format", "version")]
            return {name: stored[name] for name in wanted if name.startswith(prefix)}

    def check(self, path: Path, content: dict[str, Any]) -> dict[str, Any]:
        """`content` without its stamp."""
        if content.pop("format", None) != self.name:
            raise UserError(f"{path} is not a {self.name} file.")
        if (version := content.pop("version", None)) not in range(1, self.version + 1):
            raise Newer(
                f"{path} has version {version} of the {self.name} format, and this release "
                f"reads up to version {self.version}. Update fedduet."
            )
        return content

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Report a missing or malformed file by name."""
        try:
            yield
        except FileNotFoundError as error:
            raise UserError(f"{path} is missing. Build it first.") from error
        except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise Damaged(path, error) from error
