"""One job in a process of its own: its device, its threads, and its end on a signal."""

import gc
import importlib
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from types import FrameType

from fedduet.backbone.jobs import Features
from fedduet.config import Config
from fedduet.core import source_code
from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import Stopped
from fedduet.core.files import locked, remove_scratch
from fedduet.core.job import Job
from fedduet.core.memory import keep_freed_memory
from fedduet.evaluation.jobs import Inversion
from fedduet.pipeline.forking import Call, forking
from fedduet.pipeline.gpus import claim_gpu
from fedduet.pipeline.job_json import as_json, build_options, read_job
from fedduet.pipeline.progress import Attempt
from fedduet.pipeline.time_limit import requeued_in_time
from fedduet.runs.jobs import Run
from fedduet.runs.repair import mend_inputs

ON_DEVICE = (Features, Run, Inversion)


def work(
    planned: str, results: Path, log: Path | None, compute: Compute = AUTO, requeue: bool = False
) -> None:
    """Build a job that came as JSON. With `requeue`, one that can resume outlasts a SLURM job."""
    job = read_job(planned)
    any_gpu = isinstance(job, ON_DEVICE) and compute.device in ("auto", "cuda")
    signal.signal(signal.SIGTERM, _stop)
    output, existed = job.output(results), job.output(results).exists()
    with locked(job.lock(results)):  # a job that outlived its Snakemake may still be at work
        if output.exists() and not existed:
            return
        remove_scratch(output.parent)
        attempt, resumes = Attempt(output, log), requeue and isinstance(job, Features | Run)
        with (
            requeued_in_time(lambda: attempt.advanced) if resumes else nullcontext(),
            claim_gpu() if any_gpu else nullcontext(0) as gpu,
            attempt,
        ):
            _build(job, planned, results, compute._replace(gpu=gpu))
    gc.freeze()


def _build(job: Job, planned: str, results: Path, compute: Compute) -> None:
    # Importing torch makes millions of lasting objects, which the collector would rescan.
    gc.set_threshold(200_000)
    keep_freed_memory()
    for module in job.modules():
        if module not in job.unit.user_code:
            importlib.import_module(module)
    if source_code.reread():  # while the job waited or imported
        read_job(planned)
    mend_inputs(job, results, compute)
    job.build(results, compute)


def _stop(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # SLURM repeats it, which would cut the checkpoint short
    raise Stopped("stopped by SIGTERM. Call again to resume.")


def local_threads(config: Config) -> int | None:
    return config.compute().threads


def ensure_apart(
    job: Job,
    results: Path,
    config: Config,
    failed: set[str] | None = None,
    call: Call | None = None,
) -> bool:
    """`Job.ensure` with a process for each job, so that no run counts another's memory.

    With `failed`, a job that fails is entered there and returns False. Without, it exits. Several
    calls of this may share one `forking`, and so one import of torch.
    """
    if job.output(results).exists():
        return True
    if call is None:
        with forking(local_threads(config)) as call:
            return ensure_apart(job, results, config, failed, call)
    if job.key in (failed or ()) or not all(
        ensure_apart(needed, results, config, failed, call) for needed in job.inputs()
    ):
        return False
    log = results / "logs" / type(job).__name__.lower() / f"{job.key}.log"
    options = {"results": results, "threads": local_threads(config), "log": log}
    arguments = ["build", as_json(job), *build_options(config)]
    if status := call(arguments + [f"--{name}={value}" for name, value in options.items()]):
        if failed is None:
            sys.exit(status)
        failed.add(job.key)
    return not status
