"""Identifying the user's own archives, images and model folders by content, before any job runs."""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from fedduet.backbone.folder import CHECKPOINTS, checkpoint_checksum, folder_checksum
from fedduet.backbone.jobs import DemoWeights, Weights
from fedduet.core.errors import UserError
from fedduet.core.files import remembered, sha256, sha256_of_all, user_path
from fedduet.core.source_code import submodules
from fedduet.data.content import copy_digest, folder_digest
from fedduet.data.jobs import Archive, Own
from fedduet.data.own import Dataset
from fedduet.data.rows import DataOptions
from fedduet.data.source import PACKAGE, source
from fedduet.data.tars import files_below
from fedduet.pipeline import revisions

FOLDERS = "/"


class LocalFiles:
    """Checksums are remembered until a file's size or times change."""

    def __init__(self, results: Path) -> None:
        self._results = results
        self._listing = cache(_archives_below)

    def checksum(self, path: Path) -> str:
        return remembered([path], "", lambda: sha256(path))

    def dataset(self, path: Path, reading: DataOptions | None = None) -> Own:
        def checksum(images: Sequence[Path]) -> str:
            return remembered(images, "all", lambda: sha256_of_all(images))

        try:
            dataset = Dataset(path, reading)
            for note in dataset.notes:
                print(f"fedduet: {note}", file=sys.stderr)
            return dataset.describe(checksum)
        except OSError as error:
            raise UserError(f"datasets: {error}") from error

    def first_name(self, name: str, own: Own) -> tuple[str, Own]:
        """The name under which these very images have runs already, so that a rename costs none."""
        known = {setting.name.rsplit("_", 3)[0] for setting in self._results.glob("runs/*/*")}
        records = (
            path
            for other in sorted(known - set(submodules(PACKAGE)), key=lambda n: (n != name, n))
            for path in self._results.glob(f"runs/*/{other}_*/*/record.json")
        )
        for path in records:
            with suppress(ValueError, KeyError, TypeError):  # it is named when a target reads it
                data = json.loads(path.read_bytes())["run"]["data"]
                earlier = Own(**data["own"])
                if earlier.model_copy(update={"label": own.label}) == own:
                    return data["name"], earlier
        return name, own

    def archives(self, name: str, folder: Path | None, verify: bool) -> tuple[Archive, ...]:
        """A dataset's files: each a copy under `folder`, an unpacked one, or else its download."""
        found = []
        for official in source(name).archives:
            archive = self.archive(official, folder, verify)
            downloaded = official.output(self._results).exists()
            if folder and not archive.found and not downloaded:
                archive = self._unpacked(name, official, user_path(folder), verify)
            found.append(archive)
        return tuple(found)

    def _unpacked(self, name: str, official: Archive, folder: Path, verify: bool) -> Archive:
        origin = source(name)
        patterns = [pattern.split("/", 1) for pattern in origin.unpacked.get(official.name, ())]
        copies = [
            path
            for path in self._listing(folder)[FOLDERS]
            if any(fnmatch(path.name, top) and any(path.glob(inner)) for top, inner in patterns)
        ]
        for path in copies if origin.content else ():
            if self._content(name, path) == origin.content:
                return Archive(name=official.name, sha256=official.sha256, found=path)
        if not copies:
            return official
        path, cure = copies[0], "verify=false to use it and mark the results."
        if verify and origin.content:
            raise UserError(
                f"{path} is not the official {origin.label}: its images, labels or file names "
                f"differ. Replace it, or set {cure}"
            )
        if verify:
            text = f"{path} cannot be checked, so {official.name} is downloaded. Set {cure}"
            print(f"fedduet: {text}", file=sys.stderr)
            return official
        if copies[1:]:
            paths = ", ".join(map(str, copies))
            raise UserError(f"archives: any of these could be {official.name}. Keep one: {paths}")
        checksum = remembered(files_below(path).values(), "folder", lambda: folder_digest(path))
        return Archive(name=official.name, sha256=checksum, found=path)

    def _content(self, name: str, path: Path) -> str:
        from fedduet.data.prepare import MALFORMED  # a builder, which planning seldom needs

        try:
            return copy_digest(name, path)
        except (OSError, *MALFORMED) as error:
            raise UserError(f"cannot read {path} as {source(name).label}: {error!r}") from error

    def archive(self, official: Archive, folder: Path | None, verify: bool) -> Archive:
        """The copy of `official` under `folder` if there is one, or else its download."""
        if folder is None:
            return official
        folder = user_path(folder)
        if not folder.is_dir():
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
        named = scheme if rest and scheme != "local-dir" else ""
        file = user_path(rest if rest and scheme != "hf-hub" else backbone)
        if scheme != "hf-hub" and file.suffix in CHECKPOINTS:
            identity = checkpoint_checksum(file, named, self.checksum)
            return Weights(source=f"{named or 'local-dir'}:{file}", identity=identity)
        if not (scheme and rest):
            raise UserError(
                f"backbone is {backbone!r}. Write NAME:TAG (ViT-B-16-quickgelu:openai), "
                "hf-hub:ID, local-dir:FOLDER, a checkpoint file, or demo."
            )
        if scheme == "hf-hub":
            backbone = revisions.pinned(backbone, self._results)
        if scheme != "local-dir":
            return Weights(source=backbone, identity=backbone)
        folder = user_path(rest)
        identity = folder_checksum(folder, self.checksum)
        return Weights(source=f"local-dir:{folder}", identity=identity)


def _archives_below(folder: Path) -> dict[str, list[Path]]:
    """Possible archives by file name, and all FOLDERS. Datasets are often linked in, so it
    follows links."""
    found, visited = defaultdict(list), set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders.sort()
        found[FOLDERS].append(Path(parent).absolute())
        for name in files:
            if name.endswith((".gz", ".tgz", ".tar", ".zip", ".txt", ".yaml", ".mat")):
                found[name].append(Path(parent, name))
    return found


def link_store(results: Path, place: Path | None) -> None:
    """Make results/store a link to the folder that the `store` key names."""
    link = results / "store"
    if place is None:
        if link.is_symlink() and not link.exists():
            raise UserError(f"{link} leads to {link.readlink()}, which is gone. Make that folder.")
        return
    place = user_path(place).absolute()
    place.mkdir(parents=True, exist_ok=True)
    results.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(place, target_is_directory=True)
    if link.resolve() != place.resolve():
        raise UserError(
            f"store is {place}, but there is a store at {link.resolve()}. Move what it holds to "
            f"the new place, remove the empty {link}, and call again."
        )
