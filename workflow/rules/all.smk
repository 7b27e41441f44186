# All the rules. A Snakefile names its configuration, includes this file, and asks for `everything`.

from snakemake.utils import min_version

min_version("9.0")


# Otherwise the submit host's GPUs would also limit the jobs on a cluster.
resource_scopes:
    gpu="local",


include: "plan.smk"
include: "data.smk"
include: "train.smk"
include: "paper.smk"
