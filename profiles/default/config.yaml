# A job's settings and code are in its output's path, so Snakemake need not track them again.
rerun-triggers: [mtime]
# One method that fails does not stop the others.
keep-going: true
