# Builds every table and figure of the Fed-Duet paper: ./run snakemake --cores all

import sys
from pathlib import Path

sys.path.insert(0, workflow.basedir)  # this checkout's fedduet, wherever another is installed


configfile: Path(workflow.basedir) / "config.yaml"


include: "workflow/rules/all.smk"


rule all:
    default_target: True
    input:
        everything,
    localrule: True
