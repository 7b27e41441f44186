"""Bundles: folders of finished runs that travel between machines. See docs/formats.md."""

import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from fedduet.core.errors import UserError
from fedduet.core.files import Format, atomic, write_text
from fedduet.core.job import Job
from fedduet.evaluation import jobs as inversion
from fedduet.evaluation.metrics import all_pairs
from fedduet.plugins.registry import Methods
from fedduet.runs.jobs import Run
from fedduet.runs.record import ARRAYS, FORMAT, IMPORTED, Record
from fedduet.runs.repair import damaged

BUNDLE = Format("fedduet-bundle", 1)
MARK = "bundle.json"
RUNS, INVERSIONS = "runs/*/*/*/record.json", "inversions/*/pictures.npz"


class Moved(NamedTuple):
    new: int
    present: int
    """Those that the destination had already, and keeps."""
    unfinished: int = 0


def export(jobs: Iterable[Job], results: Path, bundle: Path) -> Moved:
    """Add the finished runs and inversions among `jobs` to a bundle, or start one."""
    if bundle.exists() and not (bundle / MARK).exists() and any(bundle.iterdir()):
        raise UserError(f"{bundle} holds other files, and is no bundle. Name a new folder.")
    wanted = [job for job in jobs if isinstance(job, Run | inversion.Inversion)]
    done = [job for job in wanted if job.output(results).exists()]
    if not done:
        raise UserError(f"none of these {len(wanted)} runs has finished. Is --config the grid's?")
    if broken := next(filter(None, (damaged(job, results) for job in done)), None):
        raise UserError(f"{broken} is damaged. Build the target again first.")
    BUNDLE.write_json(bundle / MARK, {})
    new = [job for job in done if not job.output(bundle).exists()]
    for job in new:
        if isinstance(job, Run):
            _export_run(job.output(results), job.output(bundle))
        else:
            _copy(job.output(results), job.output(bundle))
    return Moved(len(new), len(done) - len(new), len(wanted) - len(done))


def take_in(bundle: Path, results: Path) -> Moved:
    """Nothing is written unless every file of the bundle is sound."""
    if not (bundle / MARK).is_file():
        raise UserError(f"{bundle} is not a folder that `fedduet export` wrote: it has no {MARK}.")
    BUNDLE.read_json(bundle / MARK)
    if link := next((path for path in bundle.rglob("*") if path.is_symlink()), None):
        raise UserError(f"{link} is a link, and a bundle holds only plain files.")
    records, pictures = sorted(bundle.glob(RUNS)), sorted(bundle.glob(INVERSIONS))
    for path in records:
        _check_run(path, bundle)
    for path in pictures:
        inversion.FORMAT.read_arrays(path)
    copies = {path: results / path.relative_to(bundle) for path in records + pictures}
    new = {path: copy for path, copy in copies.items() if not copy.exists()}
    for path, copy in new.items():
        if path.suffix == ".json":  # the record comes last, since it marks the run as finished
            _copy(path.with_name(ARRAYS), copy.with_name(ARRAYS))
            write_text(copy.with_name(IMPORTED), bundle.resolve().name + "\n")
        _copy(path, copy)
    return Moved(len(new), len(copies) - len(new))


def outdated(bundle: Path, methods: Methods) -> list[Path]:
    """The records whose runs would have another key under the code in force, or none."""

    def current(record: Record) -> bool:
        try:
            code = methods.user_code(record.run["method"])
            return Run(**record.run | {"user_code": code}).key == record.key
        except (UserError, ValueError):  # of a method or a release that is not here
            return False

    return [path for path in sorted(bundle.glob(RUNS)) if not current(Record.read(path))]


def _check_run(path: Path, bundle: Path) -> None:
    record = Record.read(path)
    with FORMAT.reading(path):
        run, split = record.run, record.run["partition"]
        setting = f"{run['data']['name']}_{split['scheme']}_T{split['tasks']}_seed{split['seed']}"
        place = ("runs", run["method"], setting, record.key)
        if path.relative_to(bundle).parts[:-1] != place or not re.fullmatch(r"\w{16}", record.key):
            raise ValueError("it describes another run than its folder's")
    FORMAT.read_arrays(path.with_name(ARRAYS))


def _export_run(record: Path, copy: Path) -> None:
    """Alignment needs one number from each pair of sums, which are most of a run's bytes."""
    arrays = FORMAT.read_arrays(record.with_name(ARRAYS))
    for at in [name.removesuffix("image_sum") for name in arrays if name.endswith("/image_sum")]:
        sums = {name: arrays.pop(at + name) for name in ("image_sum", "text_sum")}
        arrays[f"{at}pairs_sum"] = np.asarray(all_pairs(sums))
    FORMAT.write_arrays(copy.with_name(ARRAYS), arrays, compressed=True)
    content = Record.read(record).stored()
    content["run"] = _without_paths(content["run"])
    lines = (f'"{name}":{json.dumps(v, separators=(",", ":"))}' for name, v in content.items())
    write_text(copy, "{\n" + ",\n".join(lines) + "\n}\n")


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
