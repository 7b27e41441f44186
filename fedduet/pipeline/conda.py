"""Running jobs in a conda environment, which has no fedduet of its own."""

import hashlib
from contextlib import suppress
from pathlib import Path

from fedduet.core.source_code import ROOT


def link_library(cache: Path) -> Path:
    """A folder that gives another environment this fedduet, without the packages beside it."""
    folder = cache.absolute() / hashlib.sha256(bytes(ROOT)).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (folder / "fedduet").symlink_to(ROOT / "fedduet")
    return folder
