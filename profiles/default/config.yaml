# One job at a time on the GPU.
resources: {gpu: 1}
# A job's settings and code are in its output's path, so Snakemake need not track them again.
rerun-triggers: [mtime]
