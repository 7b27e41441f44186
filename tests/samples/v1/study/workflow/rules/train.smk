# From a partition and a backbone to a run record.


rule train:
    """One method in one setting with one seed."""
    input:
        job_inputs,
    output:
        "results/runs/{method}/{setting}/{key}/record.json",
    log:
        "results/logs/train/{method}/{setting}-{key}.log",
    conda:
        ENVIRONMENT
    threads: THREADS
    resources:
        gpu=GPUS,
        mem_mb=megabytes,
        runtime=minutes,
    params:
        command=command,
    shell:
        BUILD


rule invert:
    """An attempt to recover images from a client's summary."""
    input:
        job_inputs,
    output:
        "results/inversions/{key}/pictures.npz",
    log:
        "results/logs/invert/{key}.log",
    conda:
        ENVIRONMENT
    threads: THREADS
    resources:
        gpu=GPUS,
        mem_mb=megabytes,
        runtime=minutes,
    params:
        command=command,
    shell:
        BUILD
