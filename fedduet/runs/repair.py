"""Finding stored results that are damaged, and building a job only from whole inputs."""

import json
import logging
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path

import safetensors

from fedduet.backbone import cache
from fedduet.backbone.jobs import CONFIG, WEIGHTS, Features
from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import Damaged, Newer, UserError
from fedduet.core.files import locked, remembered, remove_scratch
from fedduet.core.job import Job
from fedduet.data import store
from fedduet.data.jobs import Data
from fedduet.runs.jobs import Run
from fedduet.runs.record import ARRAYS, Record

log = logging.getLogger(__name__)


def damaged(job: Job, results: Path) -> Path | None:
    """A broken file of a job whose output exists."""
    fault = _fault(job, results)
    return fault.path if fault else None


def set_aside(jobs: Iterable[Job], results: Path) -> bool:
    """Rename damaged outputs, so that their jobs run again. Returns whether there were any."""
    broken = {job.output(results): fault for job in jobs if (fault := _fault(job, results))}
    for output, fault in broken.items():
        kept = output.replace(output.with_name(f"{output.name}.damaged"))
        text = f"{fault.path} is damaged, so its job runs again: {fault.reason}. Kept: {kept}"
        print(f"fedduet: {text}", file=sys.stderr)
    return bool(broken)


def ensure(job: Job, results: Path, compute: Compute = AUTO) -> Path:
    """Build what is missing or damaged among the job's inputs, and then the job itself."""
    if not job.output(results).exists():
        mend_inputs(job, results, compute)
        with locked(job.lock(results)):
            if not job.output(results).exists():
                job.build(results, compute)
    return job.output(results)


def mend_inputs(job: Job, results: Path, compute: Compute = AUTO) -> None:
    """In place and under a lock, since other jobs may be about to read the same input."""
    for needed in job.inputs():
        if not needed.modules():  # an archive, which is checked as it is read
            needed.ensure(results)
        else:
            _mend(needed, results, compute)


def _mend(job: Job, results: Path, compute: Compute = AUTO) -> None:
    with locked(job.lock(results)):
        if fault := _fault(job, results):
            log.warning("%s is damaged, so it is built again: %s.", fault.path, fault.reason)
        if fault or not job.output(results).exists():
            mend_inputs(job, results, compute)
            remove_scratch(job.output(results).parent)
            job.build(results, compute)


def _fault(job: Job, results: Path) -> Damaged | None:
    if not (output := job.output(results)).exists():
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
