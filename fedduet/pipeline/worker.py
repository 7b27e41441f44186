"""One job in a process of its own: its device, its threads, and its end on a signal."""

import gc
import importlib
import os
import signal
import subprocess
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
from fedduet.evaluation.jobs import Inversion
from fedduet.pipeline.gpus import claim_gpu
from fedduet.pipeline.job_json import as_json, build_options, read_job
from fedduet.pipeline.progress import Attempt
from fedduet.runs.jobs import Run
from fedduet.runs.repair import mend_inputs

ON_DEVICE = (Features, Run, Inversion)
THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def work(planned: str, results: Path, log: Path | None, compute: Compute = AUTO) -> None:
    """Build a job that came as JSON."""
    job = read_job(planned)
    any_gpu = isinstance(job, ON_DEVICE) and compute.device in ("auto", "cuda")
    signal.signal(signal.SIGTERM, _stop)
    output, existed = job.output(results), job.output(results).exists()
    with locked(job.lock(results)):  # a job that outlived its Snakemake may still be at work
        if output.exists() and not existed:
            return
        remove_scratch(output.parent)
        with claim_gpu() if any_gpu else nullcontext(0) as gpu, Attempt(output, log):
            _build(job, planned, results, compute._replace(gpu=gpu))
    gc.freeze()


def _build(job: Job, planned: str, results: Path, compute: Compute) -> None:
    # Importing torch makes millions of lasting objects, which the collector would rescan.
    gc.set_threshold(200_000)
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


def ensure_apart(job: Job, results: Path, config: Config, failed: set[str] | None = None) -> bool:
    """`Job.ensure` with a process for each job, so that no run counts another's memory.

    With `failed`, a job that fails is entered there and returns False. Without, it exits.
    """
    if job.output(results).exists():
        return True
    if job.key in (failed or ()) or not all(
        ensure_apart(j, results, config, failed) for j in job.inputs()
    ):
        return False
    log = results / "logs" / type(job).__name__.lower() / f"{job.key}.log"
    options = {"results": results, "threads": (threads := local_threads(config)), "log": log}
    command = [sys.executable, "-m", "fedduet", "build", as_json(job), *build_options(config)]
    command += [f"--{name}={value}" for name, value in options.items()]
    limits = dict.fromkeys(THREAD_POOLS, str(threads))  # as Snakemake sets them for its jobs
    if status := subprocess.call(command, env=os.environ | limits):
        if failed is None:
            sys.exit(status)
        failed.add(job.key)
    return not status
