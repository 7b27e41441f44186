"""From archives to a store: the caps per class, and the validation split."""

import gzip
import hashlib
import importlib
import logging
import os
import pickle
import tarfile
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import UserError
from fedduet.core.files import sha256
from fedduet.core.seeds import derive
from fedduet.data.content import content_digest, copy_digest, folder_digest
from fedduet.data.jobs import Data, Sample
from fedduet.data.source import Contents, Entry, Source, source_of
from fedduet.data.store import Store, write_split, write_store
from fedduet.data.tars import inflating_in, refuse_escapes

log = logging.getLogger(__name__)
MALFORMED = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    pickle.UnpicklingError,
    yaml.YAMLError,
    EOFError,
    LookupError,
    ValueError,
)


def build(job: Data, results: Path, compute: Compute = AUTO) -> None:
    if job.whole:
        _split(job, job.whole.output(results), job.output(results))
        return
    reader, source = importlib.import_module(job.modules()[-1]), source_of(job)
    paths = [archive.output(results) for archive in job.archives]
    official = [a.sha256 for a in job.archives] == [a.sha256 for a in source.archives]
    for archive, path in zip(job.archives, paths, strict=True):
        if path.is_dir() and official and copy_digest(job.name, path) == source.content:
            continue
        found = folder_digest(path) if path.is_dir() else sha256(path)
        if found != archive.sha256:
            raise UserError(f"{path} has changed: its checksum is {found}, not {archive.sha256}.")
    try:
        for path in (path for path in paths if path.suffix == ".zip" and path.is_file()):
            with zipfile.ZipFile(path) as zipped:
                refuse_escapes(zipped)
        arguments = (job.found, job.own, job.reading) if job.own else paths
        with inflating_in(job.output(results).parent), reader.read(*arguments) as contents:
            contents = contents._replace(train=list(contents.train), test=list(contents.test))
            order = source.class_order or range(len(contents.classes))
            if len(contents.classes) != len(order):
                raise ValueError(f"{len(contents.classes)} classes, not {len(order)}")
            if official and source.content and paths[0].is_file():
                _check_content(contents, source, paths[0])
            write_store(
                job.output(results),
                *select(contents, job),
                side=source.side,
                upright=bool(job.own),
                white=contents.white,
                threads=compute.threads or os.cpu_count() or 1,
                label=source.label,
                stream=source.stream,
                official=official,
                source=[f"{path.name}/" if path.is_dir() else path.name for path in paths],
                classes=contents.classes,
                class_order=list(order),
            )
    except MALFORMED as error:
        names = job.found or ", ".join(map(str, paths))
        raise UserError(f"cannot read {names} as {source.label}: {error!r}") from error


def _check_content(contents: Contents, source: Source, path: Path) -> None:
    if (found := content_digest(contents)) == source.content:
        return
    log.warning(
        "Warning: %s is the official archive, but its content has the digest %s, and not the "
        "pinned %s, which came from a public copy. Going on with the archive. Imported runs may "
        "have seen other images; please report this.",
        *(path, found, source.content),
    )


def _split(job: Data, whole: Path, manifest: Path) -> None:
    store = Store(whole)
    rows = np.flatnonzero(~store.is_test).tolist()
    names = store.names.tolist()
    row_of = {
        Entry(names[r], int(store.labels[r]), partial(store.encoded, r), int(store.parts[r])): r
        for r in rows
    }
    splits = select(Contents(store.classes, row_of, ()), job)
    write_split(manifest, whole, *([row_of[entry] for entry in split] for split in splits))


def select(contents: Contents, job: Data) -> tuple[list[Entry], list[Entry]]:
    """The images to train on and to score. With `validation`, no test image is among them."""
    train = _capped(contents.train, job.train_per_class, job.sample)
    test = {} if job.validation else _capped(contents.test, job.test_per_class, job.sample)
    if job.validation:
        for group, entries in train.items():
            order = derive("validation", *group).permutation(len(entries))
            cut = round(job.validation * len(entries))
            train[group] = [entries[i] for i in sorted(order[cut:])]
            test[group] = [entries[i] for i in sorted(order[:cut])]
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


def _capped(
    entries: Iterable[Entry], cap: int | None, sample: Sample
) -> dict[tuple[int, int], list[Entry]]:
    """`cap` entries of each part and class, sorted by file name.

    A random sample goes by a hash of the file name, so a larger cap keeps a smaller one's images.
    """

    def rank(entry: Entry) -> str:
        if sample == "first":
            return entry.name
        return hashlib.sha256(os.fsencode(entry.name)).hexdigest()

    groups = defaultdict(list)
    for entry in sorted(entries, key=rank):
        groups[entry.part, entry.label].append(entry)
    return {group: sorted(members[:cap], key=lambda e: e.name) for group, members in groups.items()}
