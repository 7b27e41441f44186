"""The user's own images, as rows: from a folder of class folders, or from a CSV file."""

import csv
import io
import os
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from fedduet.core.errors import UserError

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "imagepath", "image"),
    "label": ("label", "class"),
    "split": ("split",),
    "domain": ("domain",),
    "client": ("client",),
}
"""Each column's headers, the preferred one first."""
NOT_IMAGES = (".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".aae", ".db", ".ini")


class Row(NamedTuple):
    path: Path
    place: str
    """Where a message sends the user."""
    label: str
    split: str = ""
    domain: str = ""
    client: str = ""


def read_rows(path: Path) -> list[Row]:
    if not path.exists():
        raise UserError(f"datasets: there is no {path}.")
    if not (rows := list(_from_folder(path) if path.is_dir() else _from_csv(path))):
        raise UserError(f"{path} has no images. docs/own-data.md shows the layouts.")
    return rows


def folded(text: str) -> str:
    """Equal for names that differ only in case, or in how their accents are stored."""
    return unicodedata.normalize("NFC", text).casefold()


def _from_folder(root: Path) -> Iterator[Row]:
    folders = _visible(root)
    splits = [folder for folder in folders if folded(folder.name) in SPLITS and folder.is_dir()]
    # Without class folders inside, `train` is a class like `bus`.
    if any(inner.is_dir() for folder in splits for inner in _visible(folder)):
        if others := [folder for folder in folders if folder not in splits]:
            raise UserError(f"{others[0]} lies beside {splits[0]}, but is no split. Move it.")
        folders = [inner for folder in splits for inner in _visible(folder)]
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is in no class folder. Move it into one, or away.")
        split = "" if folder.parent == root else SPLITS[folded(folder.parent.name)]
        yield from (Row(file, str(file), _tidy(folder.name), split) for file in _files(folder))


def _visible(folder: Path) -> list[Path]:
    """Without what operating systems and labelling tools leave beside images."""
    return [
        path
        for path in sorted(folder.iterdir())
        if not path.name.startswith((".", "__MACOSX", "@eaDir"))
        and (path.suffix.lower() not in NOT_IMAGES or path.is_dir())
    ]


def _files(folder: Path) -> Iterator[Path]:
    for path in _visible(folder):
        yield from _files(path) if path.is_dir() else [path]


def _from_csv(path: Path) -> Iterator[Row]:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as CSV UTF-8.") from None
    listed = cache(_listed)
    try:
        for line, cells in _records(path, text):
            place = f"{path}, line {line}"
            if empty := [name for name in ("path", "label") if not cells[name]]:
                raise UserError(f"{place}: the {empty[0]} is empty.")
            if not (file := _find(path.parent, cells["path"], listed)):
                raise UserError(f"{place}: there is no file {cells['path']} from {path.parent}.")
            if (split := folded(cells.get("split", ""))) and split not in SPLITS:
                raise UserError(f"{place}: the split is {split!r}. Write train, val or test.")
            label, domain, client = (_tidy(cells.get(n, "")) for n in ("label", "domain", "client"))
            yield Row(file, place, label, SPLITS.get(split, ""), domain, client)
    except csv.Error as error:
        raise UserError(f"cannot read {path} as CSV: {error}") from None


def _records(path: Path, text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The lines below the header, which is the first to name both a path and a label."""
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        lines = ([cell.strip() for cell in line] for line in reader)
        if header := next((line for line in lines if {"path", "label"} <= {*_columns(line)}), None):
            break
    else:
        raise UserError(f"{path} has no header line with the columns path and label.")
    columns, keys = _columns(header), list(map(_key, header))
    if twice := [header[i] for i in columns.values() if keys.count(keys[i]) > 1]:
        raise UserError(f"{path} has two columns called {twice[0]}.")
    for line in lines:
        if any(line[len(header) :]):
            raise UserError(f"{path}, line {reader.line_num} has more cells than the header.")
        if any(line) and line != header:
            line += [""] * (len(header) - len(line))
            yield reader.line_num, {name: line[i] for name, i in columns.items()}


def _columns(line: list[str]) -> dict[str, int]:
    keys = list(map(_key, line))
    found = {
        name: [keys.index(h) for h in spellings if h in keys] for name, spellings in COLUMNS.items()
    }
    return {name: places[0] for name, places in found.items() if places}


def _key(header: str) -> str:
    return "".join(filter(str.isalnum, folded(header)))


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _listed(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in folder.iterdir() if folder.is_dir() else ():
        found.setdefault(folded(path.name), []).append(path)
    return found


def _find(
    folder: Path, written: str, listed: Callable[[Path], dict[str, list[Path]]]
) -> Path | None:
    """A path as written, or else as Windows and macOS would read it."""
    if os.path.isfile(plain := folder / os.path.expanduser(written)):  # noqa: PTH111, PTH113
        return plain
    windows = PureWindowsPath(written)
    # From another machine's drive, the longest tail that lies below the folder.
    for start in range(1, len(windows.parts)) if windows.drive else [0]:
        path = folder
        for part in windows.parts[start:]:
            matches = listed(path).get(folded(part), [])
            path = matches[0] if len(matches) == 1 else path / part.replace("\\", "/")
        if os.path.isfile(path):  # noqa: PTH113
            return path
    return None
