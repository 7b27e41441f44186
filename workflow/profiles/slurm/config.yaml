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

# So many runs that read cached features share one job, and take turns on its one GPU.
group-components:
  cached: 10
resources:
  gpu: 1

# Your site. Each rule asks for its own time and memory; `time_limit` in config.yaml caps the time.
default-resources: # for all jobs, and so for those that need no GPU
  # slurm_partition: cpu
  # slurm_account: my_project
  mem_mb: 8000
set-resources:
  train: &on_a_gpu
    # slurm_partition: gpu
    # qos: normal
    # gpu_model: a100
    # At a site that wants --gres in place of --gpus:
    # gres: "'gpu:a100:1'"
    # gpu: 0
    nodes: 1
  features: *on_a_gpu
  invert: *on_a_gpu
