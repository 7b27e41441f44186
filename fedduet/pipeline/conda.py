"""Running jobs in a conda environment, which has no fedduet of its own."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from fedduet.core.errors import UserError
from fedduet.core.files import write_text
from fedduet.core.source_code import LAYOUT, ROOT

TORCH_BUILDS = "https://download.pytorch.org/whl/"


def with_torch(build: str, cache: Path) -> Path:
    """A copy of envs/environment.yaml that takes another of torch's official builds."""
    pinned = LAYOUT / "envs" / "environment.yaml"
    if build == "default":
        return pinned
    if not re.fullmatch(r"cpu|cu\d+", build):
        raise UserError(f"FEDDUET_TORCH is {build!r}. Write default, cpu, or as in cu126.")
    text = pinned.read_text("utf-8")
    text = re.sub(r"(?m)- torch(vision)?==.*$", rf"\g<0>+{build}", text)
    text += f"      - --extra-index-url {TORCH_BUILDS}{build}\n"
    path = cache.absolute() / f"environment-{build}.yaml"
    write_text(path, text)
    return path


def link_library(cache: Path) -> Path:
    """A folder that gives another environment this fedduet, without the packages beside it."""
    folder = cache.absolute() / hashlib.sha256(bytes(ROOT)).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (folder / "fedduet").symlink_to(ROOT / "fedduet")
    return folder
