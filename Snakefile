# Builds every table and figure of the Fed-Duet paper: ./run snakemake --cores all

from pathlib import Path

from snakemake.utils import min_version

min_version("9.0")


configfile: Path(workflow.basedir) / "config.yaml"


# Otherwise the submit host's GPUs would also limit the jobs on a cluster.
resource_scopes:
    gpu="local",


include: "workflow/rules/plan.smk"
include: "workflow/rules/data.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/paper.smk"


rule all:
    default_target: True
    input:
        everything,
    localrule: True
