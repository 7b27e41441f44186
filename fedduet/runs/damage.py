"""Finding stored results that are damaged, and setting them aside so that they are made again."""

import json
import logging
import zipfile
from collections.abc import Iterable
from pathlib import Path

import safetensors

from fedduet.backbone import cache
from fedduet.backbone.jobs import CONFIG, WEIGHTS, Features
from fedduet.core.errors import Damaged, Newer, UserError
from fedduet.core.files import remembered
from fedduet.core.job import Job
from fedduet.data import store
from fedduet.data.jobs import Archive, Data
from fedduet.federation.record import ARRAYS, Record
from fedduet.runs.jobs import Run

log = logging.getLogger(__name__)


def damaged(job: Job, results: Path) -> Path | None:
    """A broken file of a job whose output exists."""
    fault = _fault(job, results)
    return fault.path if fault else None


def set_aside(jobs: Iterable[Job], results: Path) -> None:
    """Rename damaged outputs, so that their jobs run again."""
    broken = {job.output(results): fault for job in jobs if (fault := _fault(job, results))}
    for output, fault in broken.items():
        kept = output.replace(output.with_name(f"{output.name}.damaged"))
        log.warning(
            "%s is damaged, so it is built again: %s. Kept: %s", fault.path, fault.reason, kept
        )


def _fault(job: Job, results: Path) -> Damaged | None:
    output = job.output(results)
    if isinstance(job, Archive) or not output.exists():  # an archive is checked as it is read
        return None
    try:
        if isinstance(job, Run):
            _check_run(job, output)
        elif isinstance(job, Data | Features):
            _check_contents(job, output)
        else:
            _check_file(output)
            if output.name == CONFIG:
                _check_file(output.with_name(WEIGHTS))
    except Newer:
        raise
    except UserError as error:
        return error if isinstance(error, Damaged) else Damaged(output, error)
    return None


def _check_run(run: Run, output: Path) -> None:
    record = Record.read(output)
    split = {
        name: record.run.get("partition", {}).get(name) for name in ("scheme", "tasks", "seed")
    }
    planned = {name: getattr(run.partition, name) for name in split}
    if record.run.get("method") != run.method or split != planned:
        raise Damaged(output, ValueError("it describes another run"))
    record.check_arrays(output.with_name(ARRAYS))


def _check_contents(job: Data | Features, manifest: Path) -> None:
    """The files are read in full only when their sizes or times have changed."""
    files = [manifest, *sorted(manifest.parent.glob("*.bin")), *manifest.parent.glob("*.npz")]
    if isinstance(job, Data) and (images := store.images_file(manifest)).exists():
        files.append(images)

    def check() -> str:
        if path := (store if isinstance(job, Data) else cache).broken_file(manifest):
            raise Damaged(path, ValueError("it is missing, or not as it was written"))
        return "whole"

    remembered(files, "whole", check)


def _check_file(path: Path) -> None:
    try:
        with path.open("rb") as file:
            if path.suffix == ".npz":
                zipfile.ZipFile(file).close()
            elif path.suffix == ".safetensors":
                safetensors.safe_open(path, "numpy")
            else:
                json.load(file)
    except (
        ValueError,
        FileNotFoundError,
        zipfile.BadZipFile,
        safetensors.SafetensorError,
    ) as error:
        raise Damaged(path, error) from error
