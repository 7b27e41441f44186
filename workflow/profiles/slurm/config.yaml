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

# Your site. Each rule asks for its own time and memory; `time_limit` in config.yaml caps the time.
default-resources: # for all jobs, and so for those that need no GPU
  # slurm_partition: cpu
  # slurm_account: my_project
  mem_mb: 8000
set-resources:
  train: &on_a_gpu
    # slurm_partition: gpu
    # qos: normal
    # clusters: my_cluster
    # Any GPU is asked for with --gres=gpu:1. For one model, use the first of these lines, or the
    # second if its name has a hyphen:
    # gres: "'gpu:a100:1'"
    # slurm_extra: "'--gpus-per-node=a100-80gb:1'"
    tmpdir: system_tmpdir # as by default. Snakemake refuses a rule without entries
  features: *on_a_gpu
  distil: *on_a_gpu
  invert: *on_a_gpu
