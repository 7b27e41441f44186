"""The files of an open_clip folder."""

from collections.abc import Callable
from pathlib import Path

from fedduet.backbone.jobs import CONFIG, WEIGHTS
from fedduet.core.errors import UserError
from fedduet.core.files import sha256

CHECKPOINTS = (".safetensors", ".bin", ".pth", ".pt")
STANDARD = (
    WEIGHTS, "open_clip_pytorch_model.safetensors", "open_clip_pytorch_model.bin",
    "open_clip_pytorch_model.pth", "model.safetensors", "pytorch_model.bin", "pytorch_model.pth",
    "model.pth",
)  # fmt: skip
"""A hub publishes one model under several of these names. open_clip reads the first it finds."""


def folder_checksum(folder: Path, checksum: Callable[[Path], str] = sha256) -> str:
    """Identifies a model by the content of its configuration and weights, wherever it lies."""
    _refuse_transformers(folder)
    if not (folder / CONFIG).is_file():
        raise UserError(f"backbone: there is no {folder / CONFIG}.")
    weights = sorted(p for p in folder.iterdir() if p.suffix in (".safetensors", ".bin", ".pth"))
    if not weights:
        raise UserError(f"backbone: {folder} holds no weights (.safetensors, .bin or .pth).")
    names = [path.name for path in weights]
    if names[1:] and not set(names) <= set(STANDARD):
        raise UserError(
            f"backbone: {folder} holds several weight files ({', '.join(names)}), and only one "
            f"would be read. Give each model a folder of its own, with a copy of {CONFIG}."
        )
    read = names.index(min(names, key=STANDARD.index)) if names[1:] else 0
    parts = [checksum(path) for path in (folder / CONFIG, *weights)]
    if read:
        parts.append(f"reads {read}")
    return "+".join(parts)


def checkpoint_checksum(
    file: Path, architecture: str, checksum: Callable[[Path], str] = sha256
) -> str:
    """Of one file of weights, with an architecture's name or else the configuration beside it."""
    if not file.is_file():
        raise UserError(f"backbone: there is no {file}.")
    if not architecture:
        _refuse_transformers(file.parent)
    if not architecture and not file.with_name(CONFIG).is_file():
        raise UserError(
            f"backbone: there is no {CONFIG} beside {file}, so name its architecture, as in "
            f"ViT-B-16-quickgelu:{file}"
        )
    return f"{architecture or checksum(file.with_name(CONFIG))}+{checksum(file)}"


def _refuse_transformers(folder: Path) -> None:
    theirs = folder / "config.json"
    if (
        not (folder / CONFIG).is_file()
        and theirs.is_file()
        and b"model_type" in theirs.read_bytes()
    ):
        raise UserError(
            f"backbone: {folder} is in the format of the transformers library, and fedduet reads "
            f"open_clip's, with an {CONFIG}. For OpenAI's weights, name them, as in "
            "ViT-B-16-quickgelu:openai."
        )
