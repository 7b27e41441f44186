"""Validates the configuration and plans every job, so that a rule can find its job by key."""

import os
import shlex
import sys

from snakemake.exceptions import WorkflowError

sys.path.insert(0, workflow.basedir)

from fedduet.errors import UserError
from fedduet.handover import as_json, order_file, place_order
from fedduet.paper.order import plan_table
from fedduet.paper.targets import TARGETS
from fedduet.plan import Plan

RESULTS = Path("results")

try:
    PLAN = Plan(config, RESULTS)
    ORDERS = {name: plan_table(PLAN, name)[0] for name in TARGETS}
except UserError as error:
    sys.exit(f"fedduet: {error}")

if workflow.is_main_process:
    print(PLAN.banner(), file=sys.stderr)
    for order in ORDERS.values():
        place_order(order, RESULTS)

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


def planned(wildcards):
    if wildcards.key not in PLAN.jobs:
        raise WorkflowError(
            f"no job has the key {wildcards.key}: the code or the configuration has changed."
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
