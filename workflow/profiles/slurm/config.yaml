# ./run snakemake --profile workflow/profiles/slurm results/table1.tex
# Do not add --cores: it would cap each job's threads at the submit host's.
executor: slurm
configfile: workflow/profiles/slurm/paper.yaml
jobs: 100
local-cores: 2
latency-wait: 60
keep-going: true
rerun-incomplete: true
retries: 2
# sacct hangs on cancelled jobs, and where accounting is off.
slurm-status-command: squeue

# Add your site's slurm_account and slurm_partition here.
default-resources:
  mem_mb: 8000 * attempt
  runtime: 60 * attempt
set-resources:
  prepare:
    runtime: 240 * attempt
  features:
    runtime: 240 * attempt
  train:
    mem_mb: 32000 * attempt
    runtime: 360 * attempt
