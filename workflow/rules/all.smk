# All the rules. A Snakefile names its configuration, includes this file, and asks for `everything`.

from snakemake.utils import min_version

min_version("9.0")


include: "plan.smk"
include: "resources.smk"
include: "data.smk"
include: "train.smk"
include: "paper.smk"
