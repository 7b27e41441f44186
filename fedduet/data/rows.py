"""What all readers of the user's own data share: rows, options, and the names of splits."""

import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field, PositiveFloat

from fedduet.core.errors import UserError
from fedduet.core.names import slug
from fedduet.core.values import Value

SPLITS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class DataOptions(Value):
    """What settles an own dataset that could be read in two ways."""

    model_config = ConfigDict(use_attribute_docstrings=True, coerce_numbers_to_str=True)

    folders: str | None = Field(
        None, pattern=r"^((split|domain|client)/)*class(/(split|domain|client))*$"
    )
    """What each level of folders is, such as domain/class."""
    class_names: Literal["as_written"] | dict[str, str] | Path | None = None
    """Names by label, or a file with a label and its name on each line."""
    split_column: str | None = None
    """A table's column of train, val and test; or `none`, to hold out a fifth."""
    white_level: PositiveFloat | None = None
    """The value that is white in 16-bit and floating-point images."""


class Row(NamedTuple):
    path: Path
    place: str
    """Where a message sends the user."""
    label: str
    split: str = ""
    domain: str = ""
    client: str = ""
    member: int | None = None
    """Its number, where the file holds many images."""
    load: Callable[[], bytes] | None = None
    step: str = ""


class Listing(NamedTuple):
    rows: list[Row]
    passed_over: list[Path]
    notes: list[str]
    """What the user should know about how it was read."""


def dataset_label(path: Path) -> str:
    return path.resolve().name if path.is_dir() else path.stem


def option(path: Path, key: str, value: str) -> str:
    """The configuration that a message advises."""
    return f"`data_options: {{{slug(dataset_label(path))}: {{{key}: {value}}}}}`"


def split_in(name: str) -> str | None:
    """The split that a name such as seg_train, TestSet or val2017 stands for."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    found = {SPLITS[word.lower()] for word in words if word.lower() in SPLITS}
    if found == {"train", "val"}:
        return "train"
    return found.pop() if len(found) == 1 else None


def read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        kind = "CSV UTF-8" if path.suffix.lower() == ".csv" else "UTF-8"
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as {kind}.") from None


def folded(text: str) -> str:
    """Equal for names that differ only in case, or in how their accents are stored."""
    return unicodedata.normalize("NFC", text).casefold()


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))
