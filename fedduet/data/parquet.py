"""Reading image datasets in Parquet files, as Hugging Face publishes them."""

import json
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from fedduet.core.errors import UserError
from fedduet.data.rows import SPLITS, Listing, Row, folded, split_in, tidy

EXTRAS = ("split", "domain", "client", "step")


def shards(path: Path) -> list[Path]:
    if path.is_dir():
        found = (file for depth in ("", "*/", "*/*/") for file in path.glob(f"{depth}*.parquet"))
        return sorted(f for f in found if "/." not in f"/{f.relative_to(path).as_posix()}")
    return [path] if path.suffix.lower() == ".parquet" else []


def read(path: Path, files: list[Path]) -> Listing:
    try:
        import pyarrow
    except ImportError:
        raise UserError(f"{path} is Parquet, which needs pyarrow: pip install pyarrow") from None
    listing = Listing([], [], [])
    if len({f.parent for f in files if not split_in(f.parent.name)}) > 1:
        raise UserError(f"{path} has Parquet files in several folders. Name one of those.")
    for file in files:
        in_split = file != path and (split_in(file.stem) or SPLITS.get(folded(file.parent.name)))
        try:
            rows = list(_rows(file, in_split or ""))
        except pyarrow.ArrowException as error:
            raise UserError(f"cannot read {file} as Parquet: {error}") from None
        if missing := [row for row in rows if not row.label]:
            if len(missing) < len(rows):
                raise UserError(f"{missing[0].place}: the label is empty.")
            listing.passed_over.append(file)
            listing.notes.append(f"{file} has no labels, so it is passed over.")
        else:
            listing.rows.extend(rows)
    return listing


def _rows(file: Path, split: str) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    shard = ParquetFile(file)
    schema = shard.schema_arrow
    image = _column(file, schema.names, "image", "img")
    label = _column(file, schema.names, "label", "labels", "class", "fine_label")
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = about.get("info", {}).get("features", {}).get(label, {}).get("names")
    extras = [name for name in EXTRAS if name in schema.names]
    member = 0
    for group in range(shard.num_row_groups):
        for i, cells in enumerate(shard.read_row_group(group, [label, *extras]).to_pylist()):
            place, value = f"{file}, row {member + 1}", cells[label]
            text = "" if value in (None, -1) else str(value)
            if text and names and isinstance(value, int):
                if not 0 <= value < len(names):
                    raise UserError(
                        f"{place}: the label {value} is none of its {len(names)} names."
                    )
                text = names[value]
            named, domain, client, step = (
                "" if cells.get(n) is None else tidy(str(cells[n])) for n in EXTRAS
            )
            if named and not split_in(named):
                raise UserError(f"{place}: the split is {named!r}. Write train, val or test.")
            load = partial(_image, file, file.stat().st_mtime_ns, group, image, i, place)
            in_split = split_in(named) or split
            yield Row(file, place, tidy(text), in_split, domain, client, member, load, step)
            member += 1


def _column(file: Path, present: list[str], *wanted: str) -> str:
    if not (found := [name for key in wanted for name in present if folded(name) == key]):
        raise UserError(f"the Parquet file {file} has no column {wanted[0]}: {', '.join(present)}.")
    return found[0]


def _image(file: Path, version: int, group: int, column: str, row: int, place: str) -> bytes:
    cell = _images(file, version, group, column)[row].as_py()
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(content, bytes):
        raise UserError(f"{place}: the column {column} holds no image's bytes.")
    return content


@lru_cache(maxsize=256)
def _images(file: Path, version: int, group: int, column: str) -> Any:
    """Images are read class by class, so the same row groups are needed again and again."""
    from pyarrow.parquet import ParquetFile

    return ParquetFile(file, memory_map=True).read_row_group(group, [column]).column(0)
