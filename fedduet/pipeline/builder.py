"""Building a job in this process, after whatever it needs. Snakemake's jobs come here too."""

from pathlib import Path

from fedduet.core.compute import AUTO, Compute
from fedduet.core.files import locked, remove_scratch
from fedduet.core.job import Job
from fedduet.pipeline.progress import Attempt
from fedduet.runs.damage import damaged, set_aside


def ensure(job: Job, results: Path, compute: Compute = AUTO, log: Path | None = None) -> Path:
    """Return the job's output, and build it first if it is missing or damaged."""
    output = job.output(results)
    if output.exists() and not damaged(job, results):
        return output
    for needed in job.inputs():
        ensure(needed, results, compute, log)
    with locked(job.lock(results)):  # another process may be building it, or have done so by now
        set_aside([job], results)
        if not output.exists():
            remove_scratch(output.parent)
            with Attempt(output, log):
                job.build(results, compute)
    return output
