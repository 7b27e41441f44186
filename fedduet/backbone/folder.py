"""The files of an open_clip folder."""

from collections.abc import Callable
from pathlib import Path

from fedduet.backbone.jobs import CONFIG
from fedduet.errors import UserError
from fedduet.files import sha256


def folder_checksum(folder: Path, checksum: Callable[[Path], str] = sha256) -> str:
    """Identifies a model by the content of its configuration and weights, wherever it lies."""
    if not (folder / CONFIG).is_file():
        raise UserError(f"backbone: there is no {folder / CONFIG}.")
    weights = sorted(p for p in folder.iterdir() if p.suffix in (".safetensors", ".bin", ".pth"))
    if not weights:
        raise UserError(f"backbone: {folder} holds no weights (.safetensors, .bin or .pth).")
    return "+".join(checksum(path) for path in [folder / CONFIG, *weights])
