# From archives and weights to all that a run reads.


rule download:
    """A dataset's official archive, checked against its pinned checksum."""
    output:
        "results/store/archives/{key}/{name}",
    log:
        "results/logs/download/{name}-{key}.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=command,
    shell:
        BUILD


rule prepare:
    """A dataset's images in one store, within the caps per class."""
    input:
        archives=stored("archives"),
        whole_dataset=stored("whole"),
    output:
        "results/store/images/{dataset}/{key}/manifest.json",
    log:
        "results/logs/prepare/{dataset}-{key}.log",
    benchmark:
        "results/benchmarks/prepare/{dataset}-{key}.tsv"
    conda:
        ENVIRONMENT
    threads: THREADS
    resources:
        mem_mb=megabytes,
        runtime=minutes,
    params:
        command=command,
    shell:
        BUILD


rule count:
    """A dataset's numbers of classes and images."""
    input:
        images=stored("data"),
    output:
        "results/sizes/{key}/sizes.json",
    log:
        "results/logs/count/{key}.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=command,
    shell:
        BUILD


rule partition:
    """Which client holds each training image."""
    input:
        images=stored("data"),
    output:
        "results/store/partitions/{key}/owners.npz",
    log:
        "results/logs/partition/{key}.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=command,
    shell:
        BUILD


rule backbone:
    """The weights, stored so that no later job needs a network."""
    output:
        "results/store/backbones/{key}/open_clip_config.json",
    log:
        "results/logs/backbone/{key}.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=command,
    shell:
        BUILD


rule pretrain:
    """The demo's tiny backbone."""
    output:
        "results/store/pretrained/{key}/open_clip_config.json",
    log:
        "results/logs/pretrain/{key}.log",
    benchmark:
        "results/benchmarks/pretrain/{key}.tsv"
    conda:
        ENVIRONMENT
    resources:
        mem_mb=megabytes,
        runtime=minutes,
    params:
        command=command,
    shell:
        BUILD


rule prune:
    """The backbone without four blocks of each tower."""
    input:
        weights=stored("whole"),
    output:
        "results/store/pruned/{key}/open_clip_config.json",
    log:
        "results/logs/prune/{key}.log",
    benchmark:
        "results/benchmarks/prune/{key}.tsv"
    conda:
        ENVIRONMENT
    resources:
        mem_mb=megabytes,
        runtime=minutes,
    params:
        command=command,
    shell:
        BUILD


rule distil:
    """Table 9's student, which has fewer blocks and learns the backbone's features."""
    input:
        images=stored("data"),
        weights=stored("whole"),
    output:
        "results/store/students/{key}/open_clip_config.json",
    log:
        "results/logs/distil/{key}.log",
    benchmark:
        "results/benchmarks/distil/{key}.tsv"
    conda:
        ENVIRONMENT
    threads: THREADS
    resources:
        gres=one_card("distil"),
        gpu_share=gpu_share,
        mem_mb=megabytes,
        runtime=minutes,
    params:
        command=command,
    shell:
        BUILD


rule anchors:
    """K-means centroids for Fed-Duet's prompt pool."""
    input:
        weights=stored("weights"),
    output:
        "results/store/anchors/{key}/anchors.npz",
    log:
        "results/logs/anchors/{key}.log",
    benchmark:
        "results/benchmarks/anchors/{key}.tsv"
    conda:
        ENVIRONMENT
    resources:
        mem_mb=megabytes,
        runtime=minutes,
    params:
        command=command,
    shell:
        BUILD


rule features:
    """Frozen image features, shared by all methods, partitions and seeds."""
    input:
        images=stored("data"),
        weights=stored("weights"),
    output:
        "results/store/features/{key}/manifest.json",
    log:
        "results/logs/features/{key}.log",
    benchmark:
        "results/benchmarks/features/{key}.tsv"
    conda:
        ENVIRONMENT
    threads: THREADS
    resources:
        gres=one_card("features"),
        gpu_share=gpu_share,
        mem_mb=megabytes,
        runtime=minutes,
    params:
        command=command,
    shell:
        BUILD
