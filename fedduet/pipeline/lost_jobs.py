"""Ending the SLURM plugin's wait for jobs that will never be heard of again.

Under `squeue`, its version 2.8 waits for ever on a job that SLURM has forgotten (after MinJobAge),
and so also on one that was preempted and not queued again. If SLURM fails to answer once, it loses
track of all jobs. It also asks only the default cluster. This wraps its check of the jobs.
"""

import math
import shlex
import subprocess
from collections.abc import AsyncIterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedduet.core.errors import UserError

LOST = ("PREEMPTED", None)
PLUGIN, KNOWN = "snakemake-executor-plugin-slurm", "2.8."


@cache
def watch_for_lost_jobs() -> None:
    """It replaces private parts of the plugin, so it is called only where that runs the jobs."""
    if not version(PLUGIN).startswith(KNOWN):
        raise UserError(
            f"{PLUGIN} is at version {version(PLUGIN)}, and fedduet can follow its jobs only at "
            f"{KNOWN}x. Run: pip install '{PLUGIN}=={KNOWN}*'"
        )
    import snakemake_executor_plugin_slurm as plugin

    plain, plain_query = plugin.Executor.check_active_jobs, plugin.query_job_status
    before: dict[str, str | None] = {}

    clusters: set[tuple[str, ...]] = set()

    async def query_job_status(command: str, logger: Any) -> tuple[dict[str, str], float]:
        states: dict[str, str] = {}
        seconds = 0.0
        for options in clusters if command.startswith("squeue") else [()]:  # sacct asks them all
            found, spent = await plain_query(f"{command} {shlex.join(options)}", logger)
            states, seconds = states | (found or {}), seconds + (spent or 0)
        return states, seconds

    async def check_active_jobs(executor: Any, active_jobs: list[Any]) -> AsyncIterator[Any]:
        clusters.update(map(_cluster_option, active_jobs))
        waiting = [job async for job in plain(executor, active_jobs)]
        asks_squeue = waiting and executor.get_status_command() == "squeue"
        by_cluster = {c: _states(executor.run_uuid, c) if asks_squeue else None for c in clusters}
        for job in waiting:
            number, cluster = job.external_jobid, _cluster_option(job)
            states = by_cluster[cluster]
            state = "unknown" if states is None else states.get(number)
            # Twice in a row, since a job passes through such states on its way back to the queue.
            lost = state in LOST and before.get(number, "") == state
            before[number] = state
            if state in LOST:  # the plugin's pauses grow to three minutes
                settings = executor.workflow.executor_settings
                pause = settings.init_seconds_before_status_checks
                executor.next_seconds_between_status_checks = pause
            if not lost or (state and _requeue(number, cluster)):
                yield job
            elif all(Path(output).exists() for output in job.job.output):
                executor.report_job_success(job)
            else:
                fate = "was preempted" if state else "is no longer known to SLURM"
                executor.report_job_error(job, msg=f"SLURM job {number} {fate}, unfinished. ")

    plugin.Executor.check_active_jobs, plugin.query_job_status = check_active_jobs, query_job_status
    plugin.get_min_job_age = lambda: math.inf  # at a short one it turns to sacct, which may be off


def _cluster_option(submitted: Any) -> tuple[str, ...]:
    """For SLURM's commands, if the job's resources name a cluster."""
    for name in ("cluster", "clusters", "slurm_cluster"):
        if value := submitted.job.resources.get(name):
            return (f"--clusters={value}",)
    return ()


def _states(name: str, cluster: tuple[str, ...]) -> dict[str, str] | None:
    """None if SLURM does not answer."""
    command = ["squeue", "--noheader", "--array", "--states=all", "--format=%i|%T", *cluster]
    listed = subprocess.run([*command, f"--name={name}"], capture_output=True, text=True)
    lines = (line.split("|") for line in listed.stdout.split() if "|" in line)
    return None if listed.returncode else dict(lines)


def _requeue(number: str, cluster: tuple[str, ...]) -> bool:
    """A preempted job then costs no retry."""
    command = ["scontrol", *cluster, "requeue", number]
    return not subprocess.run(command, capture_output=True).returncode
