"""Making this process a job's own: its memory, its GPU, and its end on a signal."""

import gc
import importlib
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
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.gpus import claim_gpu
from fedduet.pipeline.job_files import check_key
from fedduet.pipeline.time_limit import requeued_in_time


def work(
    job: Job, results: Path, compute: Compute, log: Path | None, requeue: bool = False
) -> None:
    """With `requeue`, a job that can resume outlasts the time limit of its SLURM job."""
    signal.signal(signal.SIGTERM, _stop)
    gc.set_threshold(200_000)  # importing torch makes millions of objects, which it would rescan
    keep_freed_memory()
    planned = job.key
    with ExitStack() as stack:
        if requeue and isinstance(job, OnTowers):
            stack.enter_context(requeued_in_time())
        if isinstance(job, OnTowers | Inversion) and compute.device in ("auto", "cuda"):
            compute = compute._replace(gpu=stack.enter_context(claim_gpu()))
        for module in job.modules():
            if module not in job.unit.user_code:
                importlib.import_module(module)
        source_code.reread()  # it may have been edited while the job waited or imported
        check_key(planned, job.model_validate(job.model_dump()).key)
        ensure(job, results, compute, log)


def _stop(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # SLURM repeats it, which would cut the checkpoint short
    raise Stopped("stopped by SIGTERM. Call again to resume.")
