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

from fedduet import source_code
from fedduet.attempt import Attempt
from fedduet.backbone.jobs import Features
from fedduet.config import Config
from fedduet.errors import Stopped
from fedduet.evaluation.jobs import Inversion
from fedduet.federation.jobs import Run
from fedduet.files import locked, remove_scratch
from fedduet.gpus import own_gpu
from fedduet.handover import as_json, build_options, read_job
from fedduet.job import Job
from fedduet.repair import mend_inputs

ON_DEVICE = (Features, Run, Inversion)
THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def compute_with(device: str, threads: int | None, compiled: bool) -> None:
    """Call this before torch is imported, which reads the environment."""
    if device != "auto":
        os.environ["FEDDUET_DEVICE"] = device
    if compiled:
        os.environ["FEDDUET_COMPILE"] = "1"
    os.environ.update(dict.fromkeys(THREAD_POOLS, str(threads)) if threads else {})


def work(planned: str, results: Path, log: Path | None) -> None:
    """Build a job that was handed over as JSON."""
    job = read_job(planned)
    any_gpu = isinstance(job, ON_DEVICE) and os.getenv("FEDDUET_DEVICE", "auto") in ("auto", "cuda")
    signal.signal(signal.SIGTERM, _stop)
    output, existed = job.output(results), job.output(results).exists()
    with locked(job.lock(results)):  # a job that outlived its Snakemake may still be at work
        if output.exists() and not existed:
            return
        remove_scratch(output.parent)
        with own_gpu() if any_gpu else nullcontext(), Attempt(output, log):
            _build(job, planned, results)
    gc.freeze()


def _build(job: Job, planned: str, results: Path) -> None:
    # Importing torch makes millions of lasting objects, which the collector would rescan.
    gc.set_threshold(200_000)
    for module in job.modules():
        importlib.import_module(module)
    if source_code.reread():  # while the job waited or imported
        read_job(planned)
    mend_inputs(job, results)
    job.build(results)


def _stop(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # SLURM repeats it, which would cut the checkpoint short
    raise Stopped("stopped by SIGTERM. Call again to resume.")


def local_threads(config: Config) -> int:
    return min(config.threads, os.cpu_count() or 1)


def ensure_apart(job: Job, results: Path, config: Config) -> None:
    """`Job.ensure` with a process for each job, so that no run counts another's memory."""
    if job.output(results).exists():
        return
    for needed in job.inputs():
        ensure_apart(needed, results, config)
    log = results / "logs" / type(job).__name__.lower() / f"{job.key}.log"
    options = {"results": results, "threads": local_threads(config), "log": log}
    command = [sys.executable, "-m", "fedduet", "build", as_json(job), *build_options(config)]
    if status := subprocess.call(command + [f"--{k}={v}" for k, v in options.items()]):
        sys.exit(status)
