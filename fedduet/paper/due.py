"""Telling Snakemake that an output is due: it renders one whose request is the newer file."""

import sys
import time
from pathlib import Path

from fedduet.core.files import write_text
from fedduet.paper.output import Output
from fedduet.runs.damage import damaged, set_aside
from fedduet.runs.repeats import explain


def request_file(output: Output, folder: Path | None = None) -> Path:
    """In a folder of its own, since Snakemake lists a folder once and misses later files."""
    folder = folder or output.plan.results / "store"
    return folder / "requests" / output.name / f"{output.request.key}.json"


def write_request(output: Output, scratch: Path | None = None) -> Path:
    """Write the file if the output is due.

    A dry run names a `scratch` folder, so that nothing changes among the results.
    """
    jobs, results = output.jobs.values(), output.plan.results
    if scratch:
        for path in filter(None, (damaged(job, results) for job in jobs)):
            print(f"fedduet: {path} is damaged, so its job will run again.", file=sys.stderr)
    else:
        set_aside(jobs, results)
        # Snakemake refuses an input from the future, as a node with a fast clock writes it.
        for path in (job.output(results) for job in jobs):
            if path.exists() and path.stat().st_mtime > time.time():
                path.touch()
    announce(output)
    if request_file(output).exists() and _is_current(output):
        return request_file(output)
    path = request_file(output, scratch)
    write_text(path, output.request.model_dump_json())
    return path


def _is_current(output: Output) -> bool:
    """Whether the output is there, and none of its runs has been removed or made anew since."""
    results = output.plan.results
    if not output.request.is_published(results):
        return False
    written = (results / output.files[0]).stat().st_mtime
    paths = (job.output(results) for job in output.jobs.values())
    return all(path.exists() and path.stat().st_mtime <= written for path in paths)


def announce(output: Output) -> None:
    """Say why its runs repeat, apart from those that were explained for another target."""
    jobs = [job for key, job in output.jobs.items() if key not in output.plan.announced]
    output.plan.announced.update(output.jobs)
    for line in explain(jobs, output.plan.results, output.plan.announced):
        print(f"fedduet: {line}", file=sys.stderr)
