"""Finding results that were cut short after they were written, as by an interrupted copy."""

import json
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path

from fedduet.federation.jobs import Run
from fedduet.federation.record import ARRAYS
from fedduet.job import Job


def damaged(job: Job, results: Path) -> Path | None:
    """A broken file of a job whose output exists."""
    if not (output := job.output(results)).exists():
        return None
    paths = [output, output.with_name(ARRAYS)] if isinstance(job, Run) else [output]
    return next((path for path in paths if not _whole(path)), None)


def set_aside(jobs: Iterable[Job], results: Path) -> bool:
    """Rename damaged outputs, so that their jobs run again. Returns whether there were any."""
    broken = {job.output(results): path for job in jobs if (path := damaged(job, results))}
    for output, path in broken.items():
        kept = output.replace(output.with_name(f"{output.name}.damaged"))
        print(f"fedduet: {path} is damaged, so its job runs again. Kept: {kept}", file=sys.stderr)
    return bool(broken)


def _whole(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return zipfile.is_zipfile(file) if path.suffix == ".npz" else bool(json.load(file))
    except (ValueError, FileNotFoundError):
        return False
