"""The files of a feature cache: one array for each name, a digest of each image, and a manifest."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedduet.core.errors import UserError, unknown
from fedduet.core.files import Format, naming

FORMAT = Format("fedduet-features", 2)
FLOAT = "<f4"
DIGESTS, DIGEST_BYTES = "digests", 16


def read_features(manifest: Path, name: str) -> np.ndarray:
    """[rows, width], mapped and not loaded."""
    sizes = FORMAT.read_json(manifest)
    if name not in sizes["widths"]:
        raise UserError(unknown("frozen feature", name, sizes["widths"]))
    path = manifest.with_name(f"{name}.bin")
    with FORMAT.reading(path):
        return np.memmap(path, FLOAT, "r", shape=(sizes["rows"], sizes["widths"][name]))


def read_digests(manifest: Path) -> list[bytes]:
    content = manifest.with_name(f"{DIGESTS}.bin").read_bytes()
    return [content[i : i + DIGEST_BYTES] for i in range(0, len(content), DIGEST_BYTES)]


def broken_file(manifest: Path) -> Path | None:
    """A file that differs from what the manifest, or a note of progress, says was written."""
    facts = FORMAT.read_json(manifest)
    for name, size in _sizes(facts).items():
        path = manifest.with_name(f"{name}.bin")
        if not path.exists() or path.stat().st_size < size:
            return path
        if "crc32" in facts:
            whole = facts["crc32"][name] == zlib.crc32(
                np.memmap(path, np.uint8, "r", shape=size).data
            )
        else:  # version 1 has no checksums, but no image has features that are all zero
            whole = bool(read_features(manifest, name).any(axis=1).all())
        if not whole:
            return path
    return None


def _sizes(facts: Mapping[str, Any]) -> dict[str, int]:
    per_row = {name: 4 * width for name, width in facts["widths"].items()}
    per_row |= {DIGESTS: DIGEST_BYTES} if facts.get("crc32") else {}
    return {name: facts["rows"] * size for name, size in per_row.items()}


class Writer:
    """Appends rows. After a stop it goes on from the last `save`, if those rows are intact."""

    def __init__(self, manifest: Path, tower: str, precision: str) -> None:
        self._manifest = manifest
        self._facts: dict[str, Any] = {"rows": 0, "widths": {}, "crc32": {}}
        self._facts |= {"tower": tower, "precision": precision}
        self._progress = manifest.with_name(f"{manifest.stem}.progress")
        manifest.parent.mkdir(parents=True, exist_ok=True)
        if saved := self._saved():
            self._facts = saved
            for name, size in _sizes(saved).items():
                os.truncate(self._file(name), size)

    @property
    def rows(self) -> int:
        return self._facts["rows"]

    def append(self, digests: list[bytes], features: Mapping[str, np.ndarray]) -> None:
        contents = {name: values.astype(FLOAT).tobytes() for name, values in features.items()}
        sums = {}
        for name, content in (contents | {DIGESTS: b"".join(digests)}).items():
            if not self.rows:
                self._file(name).unlink(missing_ok=True)  # a run may still have it mapped
            try:
                with self._file(name).open("ab") as file:
                    file.write(content)
            except OSError as error:
                raise naming(error, self._file(name)) from None
            sums[name] = zlib.crc32(content, self._facts["crc32"].get(name, 0))
        widths = {name: values.shape[1] for name, values in features.items()}
        self._facts |= {"rows": self.rows + len(digests), "widths": widths, "crc32": sums}

    def save(self) -> None:
        for name in self._facts["crc32"]:
            with self._file(name).open("rb") as file:
                os.fsync(file.fileno())
        FORMAT.write_json(self._progress, self._facts)

    def finish(self) -> None:
        """The note of progress stays, so a manifest that Snakemake deletes costs no work."""
        self.save()
        FORMAT.write_json(self._manifest, self._facts)

    def discard_unsaved(self) -> None:
        if not self._progress.exists():
            for path in self._manifest.parent.glob("*.bin"):
                path.unlink()

    def _file(self, name: str) -> Path:
        return self._manifest.with_name(f"{name}.bin")

    def _saved(self) -> dict[str, Any] | None:
        try:
            saved = FORMAT.read_json(self._progress)
        except UserError:
            return None
        alike = all(saved[name] == self._facts[name] for name in ("tower", "precision"))
        return saved if alike and not broken_file(self._progress) else None
