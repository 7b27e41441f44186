# From a partition and a backbone to a run record.


rule train:
    """One method in one setting with one seed."""
    input:
        images=stored("data"),
        partition=stored("partition"),
        weights=stored("weights"),
        anchors=stored("anchors"),
        features=stored("features"),
        unseen_images=stored("unseen"),
        unseen_features=stored("unseen_features"),
    output:
        "results/runs/{method}/{dataset}_{partition}_T{tasks}_seed{seed}/{key}/record.json",
    log:
        "results/logs/train/{method}/{dataset}_{partition}_T{tasks}_seed{seed}-{key}.log",
    benchmark:
        "results/benchmarks/train/{method}/{dataset}_{partition}_T{tasks}_seed{seed}-{key}.tsv"
    group:
        sharing_group
    conda:
        ENVIRONMENT
    threads: run_threads
    resources:
        gres=one_card("train"),
        gpu_share=gpu_share,
        mem_mb=megabytes,
        runtime=minutes,
    params:
        command=command,
    shell:
        BUILD


rule invert:
    """An attempt to recover images from a client's summary."""
    input:
        images=stored("data"),
        weights=stored("weights"),
    output:
        "results/inversions/{key}/pictures.npz",
    log:
        "results/logs/invert/{key}.log",
    benchmark:
        "results/benchmarks/invert/{key}.tsv"
    conda:
        ENVIRONMENT
    threads: THREADS
    resources:
        gres=one_card("invert"),
        gpu_share=gpu_share,
        mem_mb=megabytes,
        runtime=minutes,
    params:
        command=command,
    shell:
        BUILD
