"""Laying out the workflow, the example and the measured runs in a folder of the user's."""

import shutil
from pathlib import Path

from fedduet.core.errors import UserError
from fedduet.core.files import atomic
from fedduet.core.source_code import LAYOUT

LAID_OUT = (
    "Snakefile",
    "config.yaml",
    "envs/environment.yaml",
    "examples/*.py",
    "measured/**/*",
    "profiles/**/*",
    "workflow/**/*",
)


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
