"""Validates the configuration and plans the jobs, so that a rule can find its job by key."""

import os
import shlex
import shutil
import sys
from functools import cache

from snakemake.exceptions import WorkflowError

sys.path.insert(0, workflow.basedir)

from fedduet.errors import UserError
from fedduet.handover import as_json, order_file, place_order
from fedduet.paper.order import NAMES, Order, files, outputs
from fedduet.plan import Plan

RESULTS = Path("results")

try:
    PLAN = Plan(config, RESULTS)
except UserError as error:
    sys.exit(f"fedduet: {error}")

if workflow.is_main_process:
    print(PLAN.banner(), file=sys.stderr)

THREADS = PLAN.config.threads
GPUS = int(PLAN.config.device != "cpu")

# Jobs run the code beside this Snakefile, which is the code that their keys were made from.
PATHS = os.pathsep.join(filter(None, [str(workflow.basedir), os.getenv("PYTHONPATH")]))
FEDDUET = shlex.join(["env", f"PYTHONPATH={PATHS}", sys.executable, "-P", "-m", "fedduet"])
BUILD = (
    "{FEDDUET} build {params.job:q} --device {PLAN.config.device} --threads {threads}"
    " 2>&1 | tee {log:q}"
)


wildcard_constraints:
    key="[0-9a-f]{16}",


@cache
def ordered(name):
    """Planned on demand, so that one table does not depend on the data or settings of another."""
    try:
        return Order(PLAN, name)
    except UserError as error:
        raise WorkflowError(f"cannot plan {name}: {error}") from None


def planned(wildcards):
    """A cluster job starts from its key alone, and plans until it finds that."""
    failures = []
    for name in NAMES:
        if wildcards.key not in PLAN.jobs:
            try:
                ordered(name)
            except WorkflowError as error:
                failures.append(error)
    if wildcards.key not in PLAN.jobs:
        raise WorkflowError(
            f"no job has the key {wildcards.key}: the code or the configuration has changed.",
            *failures,
        )
    return PLAN.jobs[wildcards.key]


def job_json(wildcards):
    return as_json(planned(wildcards))


def job_inputs(wildcards):
    """An output is never stale, so neither the age nor the loss of an input repeats its job."""
    job = planned(wildcards)
    # The user's own archives are left out: Snakemake would read braces in a path as wildcards.
    built = [needed for needed in job.inputs() if not getattr(needed, "found", None)]
    paths = [needed.output(RESULTS) for needed in built]
    done = job.output(RESULTS).exists()
    return [ancient(str(path)) for path in paths if path.exists() or not done]
