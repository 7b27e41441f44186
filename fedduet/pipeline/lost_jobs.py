"""Ending the SLURM plugin's wait for jobs that will never be heard of again.

Under `squeue`, its version 2.8 waits for ever on a job that SLURM has forgotten (after MinJobAge),
and so also on one that was preempted and not queued again. If SLURM fails to answer once, it loses
track of all jobs. This wraps its check of the jobs.
"""

import math
import subprocess
from collections.abc import AsyncIterator
from functools import cache
from pathlib import Path
from typing import Any

LOST = ("PREEMPTED", None)


@cache
def watch_for_lost_jobs() -> None:
    import snakemake_executor_plugin_slurm as plugin

    plain, plain_query = plugin.Executor.check_active_jobs, plugin.query_job_status
    before: dict[str, str | None] = {}

    async def query_job_status(*arguments: Any) -> tuple[dict[str, str], float]:
        states, seconds = await plain_query(*arguments)
        return states or {}, seconds or 0.0

    async def check_active_jobs(executor: Any, active_jobs: list[Any]) -> AsyncIterator[Any]:
        waiting = [job async for job in plain(executor, active_jobs)]
        asks_squeue = waiting and executor.get_status_command() == "squeue"
        states = _states(executor.run_uuid) if asks_squeue else None
        for job in waiting:
            number = job.external_jobid
            state = "unknown" if states is None else states.get(number)
            # Twice in a row, since a job passes through such states on its way back to the queue.
            lost = state in LOST and before.get(number, "") == state
            before[number] = state
            if state in LOST:  # the plugin's pauses grow to three minutes
                settings = executor.workflow.executor_settings
                pause = settings.init_seconds_before_status_checks
                executor.next_seconds_between_status_checks = pause
            if not lost or (state and _requeue(number)):
                yield job
            elif all(Path(output).exists() for output in job.job.output):
                executor.report_job_success(job)
            else:
                fate = "was preempted" if state else "is no longer known to SLURM"
                executor.report_job_error(job, msg=f"SLURM job {number} {fate}, unfinished. ")

    plugin.Executor.check_active_jobs, plugin.query_job_status = check_active_jobs, query_job_status
    plugin.get_min_job_age = lambda: math.inf  # at a short one it turns to sacct, which may be off


def _states(name: str) -> dict[str, str] | None:
    """None if SLURM does not answer."""
    command = [
        "squeue",
        "--noheader",
        "--array",
        "--states=all",
        f"--name={name}",
        "--format=%i %T",
    ]
    listed = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if listed.returncode else dict(map(str.split, listed.stdout.splitlines()))


def _requeue(number: str) -> bool:
    """A preempted job then costs no retry."""
    return not subprocess.run(["scontrol", "requeue", number], capture_output=True).returncode
