"""From archives to a store: the caps per class, and the validation split."""

import gzip
import importlib
import os
import pickle
import tarfile
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from fedduet.data.jobs import Data
from fedduet.data.source import Contents, Entry, source_of
from fedduet.data.store import write_store
from fedduet.data.tars import refuse_escapes
from fedduet.errors import UserError
from fedduet.files import sha256
from fedduet.seeds import derive

MALFORMED = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    pickle.UnpicklingError,
    EOFError,
    LookupError,
    ValueError,
)


def build(job: Data, results: Path) -> None:
    reader, source = importlib.import_module(job.modules()[-1]), source_of(job)
    paths = [archive.output(results) for archive in job.archives]
    for archive, path in zip(job.archives, paths, strict=True):
        if (found := sha256(path)) != archive.sha256:
            raise UserError(f"{path} has changed: its checksum is {found}, not {archive.sha256}.")
    try:
        for path in (path for path in paths if path.suffix == ".zip"):
            with zipfile.ZipFile(path) as zipped:
                refuse_escapes(zipped)
        with reader.read(job.found, job.own) if job.own else reader.read(*paths) as contents:
            order = source.class_order or range(len(contents.classes))
            if len(contents.classes) != len(order):
                raise ValueError(f"{len(contents.classes)} classes, not {len(order)}")
            write_store(
                job.output(results),
                *select(contents, job),
                side=source.side,
                upright=bool(job.own),
                threads=int(os.environ.get("OMP_NUM_THREADS", os.cpu_count() or 1)),
                label=source.label,
                stream=source.stream,
                official=[a.sha256 for a in job.archives] == [a.sha256 for a in source.archives],
                classes=contents.classes,
                class_order=list(order),
            )
    except MALFORMED as error:
        names = job.found or ", ".join(map(str, paths))
        raise UserError(f"cannot read {names} as {source.label}: {error!r}") from error


def select(contents: Contents, job: Data) -> tuple[list[Entry], list[Entry]]:
    """The images to train on and to score. With `validation`, no test image is among them."""
    train = _first(contents.train, job.train_per_class)
    test = {} if job.validation else _first(contents.test, job.test_per_class)
    if job.validation:
        for group, own in train.items():
            order = derive("validation", *group).permutation(len(own))
            cut = round(job.validation * len(own))
            train[group], test[group] = (
                [own[i] for i in sorted(p)] for p in (order[cut:], order[:cut])
            )
    kept, scored = ([e for group in sorted(split) for e in split[group]] for split in (train, test))

    # A class may be absent from one domain, but not from all.
    trained, tested = (Counter(entry.label for entry in split) for split in (kept, scored))
    for label, name in enumerate(contents.classes):
        if not trained[label] or not tested[label]:
            cure = " Change `validation` or raise `train_per_class`." if job.validation else ""
            raise UserError(
                f"class {name!r} of {job.name} has {trained[label]} images to train on and "
                f"{tested[label]} to score, and needs one of each.{cure}"
            )
    return kept, scored


def _first(entries: Iterable[Entry], cap: int | None) -> dict[tuple[int, int], list[Entry]]:
    """The first `cap` entries by file name, for each part and class."""
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.name):
        groups[entry.part, entry.label].append(entry)
    return {group: own[:cap] for group, own in groups.items()}
