"""What lies in a results folder that no current target uses."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fedduet.core.files import is_locked
from fedduet.core.job import Job, with_inputs
from fedduet.pipeline.progress import standing
from fedduet.runs.jobs import Run

REBUILT = (
    "store/archives/*", "store/images/*/*", "store/partitions/*", "store/backbones/*",
    "store/pretrained/*", "store/pruned/*", "store/features/*", "store/anchors/*", "sizes/*",
)  # fmt: skip
TRAINED = ("runs/*/*/*", "inversions/*", "store/students/*", "store/stopped/*")
"""Saved models are not among them: no target names one, so none can be called unused."""


class Unused(NamedTuple):
    folder: Path
    size: int
    trained: bool
    """It is a run or a student, finished or not, or the state at which a run stopped."""

    def remove(self) -> None:
        if self.folder.is_symlink():
            self.folder.unlink()
        else:
            shutil.rmtree(self.folder)


def unused(jobs: Iterable[Job], results: Path) -> list[Unused]:
    """The largest first."""
    jobs = with_inputs(jobs)
    used = {job.key for job in jobs}
    used |= {job.unstopped().key for job in jobs if isinstance(job, Run)}  # for a longer run
    found = [
        Unused(folder, sum(p.lstat().st_size for p in folder.rglob("*") if p.is_file()), trained)
        for patterns, trained in ((REBUILT, False), (TRAINED, True))
        for pattern in patterns
        for folder in results.glob(pattern)
        if folder.is_dir() and re.fullmatch("[0-9a-f]{16}", folder.name) and folder.name not in used
    ]
    return sorted(found, key=lambda entry: (-entry.size, entry.folder))


def running(results: Path) -> list[Path]:
    """The folders, or else the locks, of jobs that are at work under whatever configuration.

    A suspended job gives no sign of life but its lock. A job on another host may have no lock here.
    """
    patterns = (*REBUILT, *TRAINED, "models/*/*/*")
    folders = (folder for pattern in patterns for folder in results.glob(pattern))
    alive = [folder for folder in folders if standing(folder / "unwritten").state == "running"]
    return alive or [lock for lock in results.glob("store/locks/*") if is_locked(lock)]
