"""Identifying the user's own archives, images and model folders by content, before any job runs."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from fedduet.backbone.folder import folder_checksum
from fedduet.backbone.jobs import DemoWeights, Weights
from fedduet.data.jobs import Archive, Own
from fedduet.data.own import Dataset
from fedduet.errors import UserError
from fedduet.files import sha256, sha256_of_all, write_text


class LocalFiles:
    """Checksums are remembered under `results` until a file's size or times change."""

    def __init__(self, results: Path) -> None:
        self._cache = results / "store" / "checksums"
        self._listing = cache(_archives_below)

    def checksum(self, path: Path) -> str:
        return self._remembered([path], "", lambda: sha256(path))

    def dataset(self, path: Path) -> Own:
        def checksum(images: Sequence[Path]) -> str:
            return self._remembered(images, "all", lambda: sha256_of_all(images))

        try:
            return Dataset(path).describe(checksum)
        except OSError as error:
            raise UserError(f"datasets: {error}") from error

    def _remembered(self, paths: Sequence[Path], kind: str, compute: Callable[[], str]) -> str:
        stamp = hashlib.sha256(kind.encode())
        for path in paths:
            stat = path.stat()
            times = f"{stat.st_mtime_ns} {stat.st_ctime_ns}"
            stamp.update(os.fsencode(f"{path.absolute()} {stat.st_ino} {stat.st_size} {times}\0"))
        if not (entry := self._cache / stamp.hexdigest()).exists():
            write_text(entry, compute())
        return entry.read_text()

    def archive(self, official: Archive, folder: Path | None, verify: bool) -> Archive:
        """The copy of `official` under `folder` if there is one, or else its download."""
        if folder is None:
            return official
        if not (folder := folder.expanduser()).is_dir():
            raise UserError(f"archives: {folder} is not a folder.")
        copies = {self.checksum(path): path for path in self._listing(folder)[official.name]}
        if not copies:
            return official
        if official.sha256 in copies:
            return Archive(
                name=official.name, sha256=official.sha256, found=copies[official.sha256]
            )
        if len(copies) > 1:
            paths = ", ".join(map(str, copies.values()))
            raise UserError(f"archives: these differ, and none is official. Keep one: {paths}")
        ((checksum, path),) = copies.items()
        if verify:
            raise UserError(
                f"{path} is not the official archive: its checksum is {checksum}, not "
                f"{official.sha256}. Replace it, or set verify=false to use it and mark the "
                "results."
            )
        return Archive(name=official.name, sha256=checksum, found=path)

    def weights(self, backbone: str) -> Weights | DemoWeights:
        if backbone == "demo":
            return DemoWeights()
        scheme, _, rest = backbone.partition(":")
        if not (scheme and rest):
            raise UserError(
                f"backbone is {backbone!r}. Write NAME:TAG (ViT-B-16-quickgelu:openai), "
                "hf-hub:ID, local-dir:FOLDER or demo."
            )
        if scheme != "local-dir":
            return Weights(source=backbone, identity=backbone)
        folder = Path(rest).expanduser()
        identity = folder_checksum(folder, self.checksum)
        return Weights(source=f"local-dir:{folder}", identity=identity)


def _archives_below(folder: Path) -> dict[str, list[Path]]:
    """Possible archives by file name, through links too, since datasets are often linked in."""
    found, visited = defaultdict(list), set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders.sort()
        for name in files:
            if name.endswith((".gz", ".tgz", ".zip", ".txt", ".mat")):
                found[name].append(Path(parent, name))
    return found
