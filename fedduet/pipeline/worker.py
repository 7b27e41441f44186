"""Making this process a job's own: its memory, its GPU, and its end on a signal."""

import gc
import importlib
import logging
import re
import signal
from contextlib import ExitStack
from pathlib import Path
from types import FrameType

from fedduet.backbone.jobs import OnTowers
from fedduet.core import source_code
from fedduet.core.compute import Compute
from fedduet.core.errors import Stopped
from fedduet.core.job import Job
from fedduet.core.memory import keep_freed_memory
from fedduet.evaluation.jobs import Inversion
from fedduet.pipeline import gpus
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.cost import estimate
from fedduet.pipeline.job_files import check_key
from fedduet.pipeline.time_limit import requeued_in_time

NO_MEMORY = "out of memory|ALLOC_FAILED"
"""As torch's allocator, CUDA and cuBLAS say it."""


def work(
    job: Job,
    results: Path,
    compute: Compute,
    log: Path | None,
    requeue: bool = False,
    runs_per_gpu: int | None = None,
) -> None:
    """With `requeue`, a job that can resume outlasts the time limit of its SLURM job."""
    signal.signal(signal.SIGTERM, _stop)
    keep_freed_memory()
    planned = job.key
    with ExitStack() as stack:
        if requeue and isinstance(job, OnTowers):
            stack.enter_context(requeued_in_time())
        for module in job.modules():
            if module not in job.unit.user_code:
                importlib.import_module(module)
        source_code.reread()  # it may have been edited while the job waited or imported
        check_key(planned, job.model_validate(job.model_dump()).key)
        if isinstance(job, OnTowers | Inversion) and compute.device in ("auto", "cuda"):
            among = estimate.sharing(job, runs_per_gpu, gpus.memory_mb())
            _on_a_gpu(job, results, compute, log, among)
        else:
            ensure(job, results, compute, log)


def _on_a_gpu(job: Job, results: Path, compute: Compute, log: Path | None, among: int) -> None:
    """A run that finds too little memory on a shared card goes on alone, from its checkpoint."""
    try:
        with gpus.claim_gpu(among) as place:
            ensure(job, results, compute._replace(gpu=place), log)
        return
    except Exception as error:
        if among == 1 or not re.search(NO_MEMORY, str(error)):
            raise
    logging.getLogger(__name__).warning(
        "The shared GPU is out of memory, so this run goes on alone."
    )
    gc.collect()
    importlib.import_module("torch").cuda.empty_cache()
    _on_a_gpu(job, results, compute, log, among=1)


def _stop(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # SLURM repeats it, which would cut the checkpoint short
    raise Stopped("stopped by SIGTERM. Call again to resume.")
