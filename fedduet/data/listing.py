"""The user's own images as rows, whatever form they come in."""

from pathlib import Path

from fedduet.core.errors import UserError
from fedduet.data import folders, lists, parquet
from fedduet.data.rows import DataOptions, Listing

FILES = (".csv", ".tsv", ".txt", ".json", ".parquet")
"""An entry of `datasets` with one of these endings is a path."""


def read_listing(path: Path, options: DataOptions) -> Listing:
    if not path.exists():
        raise UserError(f"datasets: there is no {path}.")
    if shards := parquet.shards(path):
        listing = parquet.read(path, shards)
    else:
        listing = folders.read(path, options) if path.is_dir() else lists.read(path, options)
    if not listing.rows:
        raise UserError(f"{path} has no images. docs/own-data.md shows the layouts.")
    return listing
