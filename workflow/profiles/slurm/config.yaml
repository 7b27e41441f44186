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
slurm-requeue: true
# sacct hangs on cancelled jobs, and where accounting is off.
slurm-status-command: squeue

# Your site's partition and account. Each rule asks for its own GPU, time and memory.
default-resources:
  # slurm_partition: gpu
  # slurm_account: my_project
  mem_mb: 8000
