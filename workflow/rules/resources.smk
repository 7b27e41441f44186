# What a job asks for: a share of a GPU, time and memory. On a cluster, runs share a card in groups.

import psutil

from fedduet.pipeline import gpus, slurm
from fedduet.pipeline.cost import estimate
from fedduet.pipeline.lost_jobs import watch_for_lost_jobs

SHORT_SECONDS, TURNS = 600, 3
"""Runs that are shorter take so many turns in one cluster job, so that fewer wait in the queue."""


# These limit what runs at once on one machine, and not how many jobs a cluster gets.
resource_scopes:
    gpu_share="local",
    gpu="local",
    nodes="local",


def on_slurm():
    """Snakemake knows its executor only once it needs a job."""
    return IN_SLURM_JOB or getattr(workflow.executor_plugin, "name", None) == "slurm"


@cache
def has_gpu():
    if PLAN.config.device != "auto":
        return PLAN.config.device == "cuda"
    if on_slurm() and not IN_SLURM_JOB:
        return slurm.has_gpus()
    return bool(gpus.visible())


@cache
def prepare_executor():
    limits = {"gpu_share": gpus.WHOLE * max(1, len(gpus.visible()))}
    if on_slurm():
        # Where a profile asks for a node or a GPU by number, a group would ask for their sum.
        limits = {"gpu_share": gpus.WHOLE, "gpu": 1, "nodes": 1}
    elif has_gpu() and gpus.visible():  # runs that share a card must fit in the host's memory too
        limits["mem_mb"] = psutil.virtual_memory().total // 10**6
    for name, limit in limits.items():
        if name not in workflow.global_resources:
            workflow.register_resource(name, limit)
    if on_slurm() and workflow.is_main_process:
        try:
            watch_for_lost_jobs()
        except UserError as error:
            sys.exit(f"fedduet: {error}")


@cache
def card_mb():
    """A cluster's cards are known only to the jobs on them, which wait if theirs is smaller."""
    return estimate.CARD_MB if on_slurm() else gpus.memory_mb()


def among(wildcards):
    """How many jobs like this one share a card."""
    job = planned(wildcards)
    return estimate.sharing(job, PLAN.config.runs_per_gpu, card_mb()) if has_gpu() else 1


def gpu_share(wildcards):
    return gpus.WHOLE // among(wildcards) if has_gpu() else 0


def one_card(rule):
    """The function for a rule's `gres`. A profile's values are expressions, like a rule's."""
    given = workflow.resource_settings.overwrite_resources.get(rule, {})

    def gres(wildcards, input, threads, attempt):
        known = {"input": input, "threads": threads, "attempt": attempt, "rulename": rule}
        values = {
            name: resource.evaluate(wildcards, async_run=None, **known).value
            for name, resource in given.items()
            if name in ("gpu", "gpu_model", "slurm_extra")
        }
        return slurm.card_request(values) if has_gpu() else ""

    return gres


def turns(wildcards):
    job = planned(wildcards)
    is_short = has_gpu() and estimate.seconds(job).among(among(wildcards)) < SHORT_SECONDS
    return TURNS if is_short and "method" in wildcards.keys() else 1


def sharing_group(wildcards):
    """Long runs share with those of their own method, which end at about the same time."""
    size = among(wildcards) * turns(wildcards)
    if size == 1:
        return None
    name = f"{'short' if turns(wildcards) > 1 else wildcards.method}_{among(wildcards)}"
    settings = workflow.group_settings
    settings.group_components = {**settings.group_components, name: size}
    return name


def run_threads(wildcards):
    """A run on a GPU keeps one core busy, and loads images with another."""
    return min(THREADS, max(2, THREADS // among(wildcards)))


def minutes(wildcards, attempt):
    """A group asks for the sum over its turns."""
    wanted = estimate.minutes(planned(wildcards), not has_gpu(), among(wildcards)) * attempt
    return min(wanted, max(1, PLAN.config.time_limit // turns(wildcards)))


def megabytes(wildcards, attempt):
    wanted = estimate.megabytes(planned(wildcards)) * attempt
    return wanted if on_slurm() else min(wanted, psutil.virtual_memory().total // 10**6)
