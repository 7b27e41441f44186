"""Bundles: folders of finished runs that travel between machines. See docs/formats.md."""

import json
import logging
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from fedduet.core.errors import Damaged, UserError
from fedduet.core.files import SCRATCH, Format, atomic, remove_scratch, sha256, write_text
from fedduet.core.job import Job
from fedduet.data import sizes
from fedduet.evaluation import jobs as inversion
from fedduet.evaluation.likenesses import scored
from fedduet.evaluation.metrics import accuracies, all_pairs
from fedduet.federation.record import ARRAYS, EMBEDDINGS, FORMAT, IMPORTED, Record
from fedduet.plugins.registry import Methods
from fedduet.runs.damage import damaged
from fedduet.runs.jobs import Run

log = logging.getLogger(__name__)
BUNDLE = Format("fedduet-bundle", 1)
MARK = "bundle.json"
RECORD = "record.json"
RUNS = f"runs/*/*/*/{RECORD}"


class Moved(NamedTuple):
    new: int
    present: int
    """Those that the destination had already, and keeps."""
    unfinished: int = 0


def export(
    jobs: Iterable[Job], results: Path, bundle: Path, embedded: Collection[str] = ()
) -> Moved:
    """Add the finished results among `jobs` to a bundle, or start one.

    Only the runs whose keys are in `embedded` keep their test embeddings, which take 2 MB each.
    """
    others = set(bundle.glob("*")) - set(bundle.glob(SCRATCH))
    if others and not (bundle / MARK).exists():
        raise UserError(f"{bundle} holds other files, and is no bundle. Name a new folder.")
    wanted = list(jobs)
    done = [job for job in wanted if job.output(results).exists()]
    if not done:
        raise UserError(f"none of these {len(wanted)} runs has finished. Is --config the grid's?")
    if broken := next(filter(None, (damaged(job, results) for job in done)), None):
        raise UserError(f"{broken} is damaged. Build the target again first.")
    for path in sorted(set(_results_in(bundle)) - {job.output(bundle) for job in done}):
        _check(path, bundle)  # these could not be replaced

    BUNDLE.write_json(bundle / MARK, {})
    remove_scratch(bundle)
    new = 0
    for job in done:
        path, copy = job.output(results), job.output(bundle)
        remove_scratch(copy.parent)
        if _is_needed(path, copy, bundle, with_embeddings=job.key in embedded):
            new += 1
            if isinstance(job, Run):
                export_run(path, copy, with_embeddings=job.key in embedded)
            elif isinstance(job, inversion.Inversion):
                _export_inversion(job, path, copy)
            else:
                _copy(path, copy)
    return Moved(new, len(done) - new, len(wanted) - len(done))


def check_bundle(bundle: Path) -> list[Path]:
    """Returns its results, if every file of it is sound."""
    if not (bundle / MARK).is_file():
        raise UserError(f"{bundle} is not a folder that `fedduet export` wrote: it has no {MARK}.")
    BUNDLE.read_json(bundle / MARK)
    if link := next((path for path in bundle.rglob("*") if path.is_symlink()), None):
        raise UserError(f"{link} is a link, and a bundle holds only plain files.")
    paths = _results_in(bundle)
    for path in paths:
        _check(path, bundle)
    return paths


def take_in(bundle: Path, results: Path) -> Moved:
    """Nothing is written unless every file of the bundle is sound."""
    paths = check_bundle(bundle)
    new = 0
    for path in paths:
        copy = results / path.relative_to(bundle)
        if _is_needed(path, copy, results, with_embeddings=True):
            new += 1
            if path.name == RECORD:  # the record comes last, since it marks the run as finished
                _copy(path.with_name(ARRAYS), copy.with_name(ARRAYS))
                write_text(copy.with_name(IMPORTED), bundle.resolve().name + "\n")
            _copy(path, copy)
    return Moved(new, len(paths) - new)


def record_with(key: str, folder: Path) -> Path | None:
    """In a bundle, or in a results folder."""
    return next((path for path in folder.glob(RUNS) if path.parent.name == key), None)


def outdated(bundle: Path, methods: Methods) -> list[Path]:
    """The records whose runs would have another key under the code in force, or none."""

    def current(record: Record) -> bool:
        try:
            code = methods.user_code(record.run["method"])
            return Run.from_record(record.run | {"user_code": code}).key == record.key
        except (UserError, ValueError):  # of a method or a release that is not here
            return False

    return [path for path in sorted(bundle.glob(RUNS)) if not current(Record.read(path))]


def _results_in(folder: Path) -> list[Path]:
    patterns = (RUNS, "inversions/*/pictures.npz", "sizes/*/sizes.json")
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _is_needed(path: Path, copy: Path, destination: Path, with_embeddings: bool) -> bool:
    """Whether to write `copy`. A sound result stays, unless the same one brings its embeddings."""
    if not copy.exists():
        return True
    try:
        _check(copy, destination)
    except Damaged as error:
        kept = copy.replace(copy.with_name(f"{copy.name}.damaged"))
        log.warning("%s It is replaced. Kept: %s", error, kept)
        return True
    if path.name != RECORD:
        return False
    offered, present = Record.read(path), Record.read(copy)
    if offered.counts != present.counts:
        log.warning(
            "Conflict: %s gives %s, and %s gives %s. The latter stays. Runs with one key can "
            "differ by rounding on other hardware.",
            *(path, _described(offered), copy, _described(present)),
        )
        return False
    return with_embeddings and _has_embeddings(path) and not _has_embeddings(copy)


def _described(record: Record) -> str:
    scores = accuracies(record.counts, pooled=record.data["stream"] == "class")
    used = f"{record.environment['device']}, {record.environment['precision']}"
    return f"Avg {scores['avg_acc']:.2f} and Last {scores['last_acc']:.2f} ({used})"


def _has_embeddings(record: Path) -> bool:
    return bool(FORMAT.read_arrays(record.with_name(ARRAYS), prefix=EMBEDDINGS))


def _check(path: Path, folder: Path) -> None:
    if path.suffix == ".npz":
        inversion.FORMAT.read_arrays(path)
    elif path.name == RECORD:
        _check_run(path, folder)
    else:
        sizes.FORMAT.read_json(path)


def _check_run(path: Path, folder: Path) -> None:
    record = Record.read(path)
    with FORMAT.reading(path):
        run, split = record.run, record.run["partition"]
        setting = f"{run['data']['name']}_{split['scheme']}_T{split['tasks']}_seed{split['seed']}"
        place = ("runs", run["method"], setting, record.key)
        if path.relative_to(folder).parts[:-1] != place or not re.fullmatch(r"\w{16}", record.key):
            raise ValueError("it describes another run than its folder's")
    record.check_arrays(path.with_name(ARRAYS))


def export_run(path: Path, copy: Path, with_embeddings: bool = False) -> None:
    """Alignment needs one number from each pair of sums, which are most of a run's bytes."""
    record, arrays = Record.read(path), FORMAT.read_arrays(path.with_name(ARRAYS))
    for at in [name.removesuffix("image_sum") for name in arrays if name.endswith("/image_sum")]:
        sums = {name: arrays.pop(at + name) for name in ("image_sum", "text_sum")}
        arrays[f"{at}pairs_sum"] = np.asarray(all_pairs(sums))
    if not with_embeddings:
        arrays.pop(EMBEDDINGS, None)
    FORMAT.write_arrays(copy.with_name(ARRAYS), arrays, compressed=True)
    changes = {"run": _without_paths(record.run), "arrays_sha256": sha256(copy.with_name(ARRAYS))}
    content = record.model_copy(update=changes).stored()
    lines = (f'"{name}":{json.dumps(v, separators=(",", ":"))}' for name, v in content.items())
    write_text(copy, "{\n" + ",\n".join(lines) + "\n}\n")


def _export_inversion(job: inversion.Inversion, path: Path, copy: Path) -> None:
    """Real images never leave. For an own dataset, neither do the attack's guesses at them."""
    arrays = scored(inversion.FORMAT.read_arrays(path))
    if job.data.own:
        arrays.pop("pictures", None)
    inversion.FORMAT.write_arrays(copy, arrays, compressed=True)


def _without_paths(value: Any, name: str = "") -> Any:
    """Local files keep their names, and lose their places."""
    if isinstance(value, dict) and name != "settings":
        return {key: _without_paths(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if name in ("found", "path", "class_names") and isinstance(value, str):
        return PurePath(value).name
    if name == "source" and "/" in str(value) and not value.startswith("hf-hub:"):
        scheme, _, place = value.partition(":")
        return f"{scheme}:{PurePath(place).name}"
    return value


def _copy(path: Path, copy: Path) -> None:
    with atomic(copy) as scratch:
        shutil.copyfile(path, scratch)
