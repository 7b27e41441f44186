"""Reading a file that lists images: a table, lines of "path label", or CoOp's split JSON."""

import csv
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path, PureWindowsPath

from PIL import Image

from fedduet.core.errors import UserError
from fedduet.data.rows import (
    SPLITS,
    DataOptions,
    Listing,
    Row,
    folded,
    option,
    read_text,
    split_in,
    tidy,
)
from fedduet.data.tars import files_below

COLUMNS = {
    "path": (
        "path", "file", "filename", "filepath", "imagepath", "image", "paths", "files", "filenames",
        "filepaths", "imagename", "imagefile", "img", "imageid", "id",
    ),
    "label": ("label", "class", "labels", "classname", "category", "target"),
    "split": ("split",),
    "domain": ("domain",),
    "client": ("client",),
    "step": ("step",),
}  # fmt: skip
"""Each column's headers, the preferred one first."""
FLAGS = {"istrain": ("test", "train"), "istest": ("train", "test"), "isvalid": ("train", "val")}
"""Columns of false and true, and the splits that those mean."""

Records = Iterator[tuple[str, dict[str, str]]]
"""For each image, its place in the file and its cells."""


def read(path: Path, options: DataOptions) -> Listing:
    finder, rows = _Finder(path.parent), []
    for place, cells in _records(path, options):
        if empty := [name for name in ("path", "label") if not cells[name]]:
            raise UserError(f"{place}: the {empty[0]} is empty.")
        split = cells.get("split", "")
        if split and not split_in(split):
            raise UserError(f"{place}: the split is {folded(split)!r}. Write train, val or test.")
        label, domain, client = (tidy(cells.get(n, "")) for n in ("label", "domain", "client"))
        file = finder.find(cells["path"], place)
        step = cells.get("step", "")
        rows.append(Row(file, place, label, split_in(split) or "", domain, client, step=step))
    if options.split_column is None and not any(row.split for row in rows):
        in_paths = [_split_in_path(row, path.parent) for row in rows]
        if all(in_paths) and {"train"} < set(in_paths):
            rows = [row._replace(split=s) for row, s in zip(rows, in_paths, strict=True)]
    return Listing(rows, [], [])


def _split_in_path(row: Row, root: Path) -> str:
    parts = Path(os.path.relpath(row.path.parent, root)).parts
    return next(filter(None, map(split_in, parts)), "")


def _records(path: Path, options: DataOptions) -> Records:
    text = read_text(path)
    if path.suffix.lower() == ".json":
        return _from_json(path, text)
    try:
        if table := _table(text):
            return _from_table(path, *table, options)
    except csv.Error as error:
        raise UserError(f"cannot read {path} as CSV: {error}") from None
    if path.suffix.lower() in (".csv", ".tsv"):
        raise UserError(f"{path} has no header line with the columns path and label.")
    return _from_lines(path)


def _from_json(path: Path, text: str) -> Records:
    try:
        for split, entries in json.loads(text).items():
            for number, (file, _, name) in enumerate(entries, start=1):
                cells = {"path": str(file), "label": str(name), "split": split}
                yield f"{path}, entry {number} of {split}", cells
    except (ValueError, TypeError, AttributeError) as error:
        shape = '{"train": [[path, number, name], ...], "test": ...}'
        raise UserError(f"{path} is not a split file as CoOp's are, {shape}: {error}") from None


def _from_lines(path: Path) -> Records:
    """A list named after a split, such as art_train.txt, brings the other splits' beside it."""

    def stem(file: Path) -> str:
        return re.sub("|".join(sorted(SPLITS, key=len, reverse=True)), "", folded(file.name))

    beside = [
        f for f in sorted(path.parent.iterdir()) if split_in(f.stem) and stem(f) == stem(path)
    ]
    files = beside if path in beside and beside[1:] else [path]
    for file in files:
        for number, line in enumerate(read_text(file).splitlines(), start=1):
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            place = f"{file}, line {number}"
            if not (match := re.fullmatch(r'"?(.+?\.\w{2,5})"?[\s,;]+"?(.+?)"?[\s,;]*', line)):
                raise UserError(f'{place}: it is neither "path label" nor a header with those.')
            split = (split_in(file.stem) or "") if files[1:] else ""
            yield place, {"path": match[1], "label": match[2], "split": split}


def _table(text: str) -> tuple[list[str], list[tuple[int, list[str]]]] | None:
    """The header, which is the first line to name both a path and a label, and the lines below."""
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        lines = ([cell.strip() for cell in line] for line in reader)
        if header := next((line for line in lines if {"path", "label"} <= {*_columns(line)}), None):
            return header, [
                (reader.line_num, line) for line in lines if any(line) and line != header
            ]
    return None


def _from_table(
    path: Path, header: list[str], lines: list[tuple[int, list[str]]], options: DataOptions
) -> Records:
    columns, keys = _columns(header), list(map(_key, header))
    if twice := [header[i] for i in columns.values() if keys.count(keys[i]) > 1]:
        raise UserError(f"{path} has two columns called {twice[0]}.")
    for number, line in lines:
        if any(line[len(header) :]):
            raise UserError(f"{path}, line {number} has more cells than the header.")
        line += [""] * (len(header) - len(line))
    if (wanted := options.split_column) is not None:
        columns.pop("split", None)
        if _key(wanted) in keys:
            columns["split"] = keys.index(_key(wanted))
        elif _key(wanted) != "none":
            raise UserError(f"{path} has no column {wanted!r}, but {', '.join(header)}.")
    elif "split" not in columns:
        others = (i for i in range(len(header)) if i not in columns.values())
        found = [i for i in others if keys[i] in FLAGS or _names_splits(c[i] for _, c in lines)]
        if found[1:]:
            cure = option(path, "split_column", header[found[0]])
            either = " or ".join(header[i] for i in found)
            raise UserError(f"{path}: the split may be in the column {either}. Set {cure}.")
        if found:
            columns["split"] = found[0]
    flag = FLAGS.get(keys[columns["split"]]) if "split" in columns else None
    for number, line in lines:
        cells = {name: line[i] for name, i in columns.items()}
        if flag and folded(cells["split"]) in ("0", "false", "no"):
            cells["split"] = flag[0]
        elif flag and folded(cells["split"]) in ("1", "true", "yes"):
            cells["split"] = flag[1]
        yield f"{path}, line {number}", cells


def _names_splits(cells: Iterator[str]) -> bool:
    """A column of paths or of classes, which may well include a train, does not."""
    values = set(cells)
    found = {split_in(value) for value in values} - {None}
    return len(values) <= 6 and {"train"} < found


def _columns(line: list[str]) -> dict[str, int]:
    keys = list(map(_key, line))
    found = {
        name: [keys.index(h) for h in spellings if h in keys] for name, spellings in COLUMNS.items()
    }
    return {name: places[0] for name, places in found.items() if places}


def _key(header: str) -> str:
    return "".join(filter(str.isalnum, folded(header)))


class _Finder:
    """Finds the images that a list in `folder` names."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._listed = folder, cache(self._list)

    def find(self, written: str, place: str) -> Path:
        """As written; as Windows and macOS would read it; or else by its end, below the folder."""
        plain = self.folder / os.path.expanduser(written)  # noqa: PTH111
        if os.path.isfile(plain):  # noqa: PTH113
            return plain
        windows = PureWindowsPath(written)
        parts = windows.parts
        # From another machine, the longest tail that lies below the folder.
        for start in range(1, len(parts)) if windows.anchor else [0]:
            path = self.folder
            for part in parts[start:]:
                matches = self._listed(path).get(folded(part), [])
                path = matches[0] if len(matches) == 1 else path / part.replace("\\", "/")
            if os.path.isfile(path):  # noqa: PTH113
                return path
        wanted = [folded(part) for part in (parts[1:] if windows.anchor else parts)]
        candidates = self._by_name.get(wanted[-1], []) if wanted else []
        found = [file for file in candidates if self._lies_in(file, wanted[:-1])]
        if found[1:]:
            raise UserError(f"{place}: {written} may be {found[0]} or {found[1]}. Write its path.")
        if not found:
            raise UserError(f"{place}: there is no file {written} from {self.folder}.")
        return found[0]

    def _lies_in(self, file: Path, folders: list[str]) -> bool:
        """Whether the file's folders end as these do, for as far as both go."""
        real = file.parent.relative_to(self.folder).parts
        pairs = zip(reversed(real), reversed(folders), strict=False)
        return all(folded(name) == wanted for name, wanted in pairs)

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """The images below the folder, by their names with and without the extension."""
        found, endings = defaultdict(list), Image.registered_extensions()
        for file in files_below(self.folder).values():
            if file.suffix.lower() in endings and "__MACOSX" not in file.parts:
                found[folded(file.name)].append(file)
                found[folded(file.stem)].append(file)
        return found

    @staticmethod
    def _list(folder: Path) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path in folder.iterdir() if folder.is_dir() else ():
            found[folded(path.name)].append(path)
        return found
