"""The files around the library: the workflow, the example and the suite for methods."""

import hashlib
import shutil
from contextlib import suppress
from pathlib import Path

from fedduet.errors import UserError
from fedduet.files import atomic
from fedduet.source_code import ROOT

PACKED = ROOT / "fedduet" / "layout"
LAYOUT = PACKED if PACKED.is_dir() else ROOT
"""A wheel carries them inside the package; in a checkout they lie beside it."""
LAID_OUT = (
    "Snakefile",
    "config.yaml",
    "envs/environment.yaml",
    "examples/*.py",
    "measured/**/*",
    "profiles/**/*",
    "workflow/**/*",
)


def presets() -> dict[str, Path]:
    """By name. Those of the project in the working directory replace the package's."""
    paths = (path for home in (LAYOUT, Path()) for path in home.glob("workflow/presets/*.yaml"))
    return {path.stem.lower(): path for path in paths}


def lay_out(folder: Path) -> None:
    """Copy the workflow into `folder`, and overwrite nothing."""
    sources = [path for pattern in LAID_OUT for path in LAYOUT.glob(pattern) if path.is_file()]
    copies = {folder / source.relative_to(LAYOUT): source for source in sources}
    for copy, source in copies.items():
        if copy.exists() and copy.read_bytes() != source.read_bytes():
            raise UserError(f"{copy} is there already, and differs. Move it, or name a new folder.")
    for copy, source in copies.items():
        with atomic(copy) as scratch:
            shutil.copyfile(source, scratch)


def link_library(cache: Path) -> Path:
    """A folder that gives another environment this fedduet, without the packages beside it."""
    folder = cache.absolute() / hashlib.sha256(bytes(ROOT)).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (folder / "fedduet").symlink_to(ROOT / "fedduet")
    return folder
