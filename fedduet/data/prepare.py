"""From archives to a store: the caps per class, and the validation split."""

import pickle
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from fedduet.data.jobs import Data
from fedduet.data.source import Contents, Entry, source_module
from fedduet.data.store import write_store
from fedduet.errors import UserError
from fedduet.files import sha256
from fedduet.seeds import derive

MALFORMED = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    pickle.UnpicklingError,
    EOFError,
    LookupError,
    ValueError,
)


def build(job: Data, results: Path) -> None:
    module = source_module(job.name)
    source = module.SOURCE
    paths = [archive.output(results) for archive in job.archives]
    for archive, path in zip(job.archives, paths, strict=True):
        if (found := sha256(path)) != archive.sha256:
            raise UserError(f"{path} has changed: its checksum is {found}, not {archive.sha256}.")
    try:
        with module.read(*paths) as contents:
            if len(contents.classes) != len(source.class_order):
                raise ValueError(f"{len(contents.classes)} classes, not {len(source.class_order)}")
            write_store(
                job.output(results),
                *select(contents, job),
                label=source.label,
                official=[a.sha256 for a in job.archives] == [a.sha256 for a in source.archives],
                classes=contents.classes,
                class_order=source.class_order,
            )
    except MALFORMED as error:
        names = ", ".join(map(str, paths))
        raise UserError(f"cannot read {names} as {source.label}: {error!r}") from error


def select(contents: Contents, job: Data) -> tuple[list[Entry], list[Entry]]:
    """The images to train on and to score. With `validation`, no test image is among them."""
    train = _first(contents.train, job.train_per_class)
    test = {} if job.validation else _first(contents.test, job.test_per_class)
    kept: list[Entry] = []
    scored: list[Entry] = []
    for label, name in enumerate(contents.classes):
        own, held = train.get(label, []), test.get(label, [])
        if job.validation:
            order = derive("validation", label).permutation(len(own))
            cut = round(job.validation * len(own))
            own, held = ([own[i] for i in sorted(part)] for part in (order[cut:], order[:cut]))
        if not own or not held:
            cure = " Change `validation` or raise `train_per_class`." if job.validation else ""
            raise UserError(
                f"class {name!r} of {job.name} has {len(own)} images to train on and "
                f"{len(held)} to score, and needs one of each.{cure}"
            )
        kept += own
        scored += held
    return kept, scored


def _first(entries: Iterable[Entry], cap: int | None) -> dict[int, list[Entry]]:
    """Each class's first `cap` entries by file name."""
    by_class = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.name):
        by_class[entry.label].append(entry)
    return {label: own[:cap] for label, own in by_class.items()}
