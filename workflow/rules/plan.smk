# Validates the configuration and plans the jobs, so that a rule can find its job by key.

import os
import shutil
import sys
from functools import cache
from pathlib import Path

from snakemake.exceptions import WorkflowError
from snakemake.settings.types import DeploymentMethod

from fedduet.config.yaml_files import layered
from fedduet.core.errors import UserError
from fedduet.core.memory import collect_seldom
from fedduet.core.source_code import LAYOUT
from fedduet.data.jobs import Archive
from fedduet.paper.output import Output, checked_plan, files, names, target_names
from fedduet.paper.request import places
from fedduet.paper.due import request_file, write_request
from fedduet.pipeline.conda import link_library, with_torch
from fedduet.pipeline.status import failures
from fedduet.pipeline.job_files import read_job, write_job

collect_seldom()

RESULTS = Path("results")
SCRATCH = Path(".snakemake", "fedduet")

try:
    # Snakemake has read these files too, but takes 042 for 34, and accepts a key written twice.
    GIVEN = workflow.config_settings
    DEFAULTS = [Path(path) for path in workflow.configfiles if path not in GIVEN.configfiles]
    CONFIG = layered([*DEFAULTS, *GIVEN.configfiles], GIVEN.config or {})
    PLAN = checked_plan(CONFIG, RESULTS, dry=True)
except UserError as error:
    sys.exit(f"fedduet: {error}")

if workflow.is_main_process:
    print(PLAN.banner(), file=sys.stderr)

NAMES = target_names(PLAN)
THREADS = PLAN.config.threads

# Snakemake would read braces in the checkout's path as wildcards.
HOME = str(LAYOUT).replace("{", "{{").replace("}", "}}")
ENVIRONMENT = Path(HOME, "envs", "environment.yaml")
IN_CONDA = DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method
if IN_CONDA and (build := os.getenv("FEDDUET_TORCH")):
    try:
        ENVIRONMENT = with_torch(build, SCRATCH)
    except UserError as error:
        sys.exit(f"fedduet: {error}")
IN_SLURM_JOB = workflow.remote_exec and "SLURM_JOB_ID" in os.environ
# Jobs run the code that their keys were made from. A conda environment has no fedduet of its own.
CODE = link_library(SCRATCH) if IN_CONDA else workflow.basedir
PATHS = os.pathsep.join(filter(None, [str(CODE), os.getenv("PYTHONPATH")]))
PYTHON = "python" if IN_CONDA else sys.executable
FEDDUET = ["env", f"PYTHONPATH={PATHS}", PYTHON, "-P", "-m", "fedduet"]
BUILD = "exec {params.command:q} --threads {threads} --log {log:q}"


wildcard_constraints:
    key="[0-9a-f]{16}",
    partition="iid|sites|beta[^_/]+",
    tasks=r"\d+",
    seed=r"\d+",


onerror:
    print(*failures(PLAN.jobs.values(), RESULTS), sep="\n", file=sys.stderr)


def only_looking():
    """Whether this is a dry run or another view. Snakemake knows that only once it needs a job."""
    return workflow.dryrun or workflow.executor_plugin is None


@cache
def planned_output(name):
    """Planned on demand, so that one table does not depend on the data or settings of another."""
    if not only_looking():
        PLAN.settle()
    return Output(PLAN, name)


def job_file(key):
    return SCRATCH / "jobs" / f"{key}.json"


@cache
def job_with(key):
    """The call that plans a job writes it to a file. A cluster's node reads it from there."""
    if key in PLAN.jobs and workflow.is_main_process:
        write_job(PLAN.jobs[key], job_file(key))
        return PLAN.jobs[key]
    try:
        return read_job(job_file(key))
    except FileNotFoundError:
        raise WorkflowError(f"no job with the key {key} has been planned. Name a table or figure.")
    except UserError as error:
        raise WorkflowError(str(error))


def planned(wildcards):
    prepare_executor()
    return job_with(wildcards.key)


def command(wildcards):
    """The options say how to compute, and so are in no job."""
    words = [*FEDDUET, "build", str(job_file(planned(wildcards).key))]
    words += [f"--device={PLAN.config.device}", *(f"--track={name}" for name in PLAN.config.track)]
    if PLAN.config.runs_per_gpu:
        words.append(f"--runs-per-gpu={PLAN.config.runs_per_gpu}")
    if PLAN.config.compile:
        words.append("--compile")
    if IN_SLURM_JOB:
        words.append("--requeue")
    return words


def stored(field):
    """The input function for one field of a job: the files of the jobs in it, if there are any.

    An output is never stale, so neither the age nor the loss of an input repeats its job.
    """

    def paths(wildcards):
        job = planned(wildcards)
        value = getattr(job, field)
        listed = value if isinstance(value, tuple) else [value]
        # The user's own archives are left out: Snakemake would read braces in a path as wildcards.
        built = [
            needed.output(RESULTS)
            for needed in job.inputs()
            if needed in listed and not (isinstance(needed, Archive) and needed.found)
        ]
        done = job.output(RESULTS).exists()
        return [ancient(str(path)) for path in built if path.exists() or not done]

    return paths
