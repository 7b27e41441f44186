# The small-backbone study of docs/results.md, which also has its commands.
preset: quick
backbone: local-dir:../shared/models/mini-clip
archives: ../shared/data
verify: false
mixed_precision: always # bfloat16, as on a GPU
threads: 1 # rounding, and so the counts, depend on it
experiments:
  released:
    caption: Fed-Duet as the paper describes it, and as its authors released it.
    methods: [fedduet, "fedduet:released", zeroshot]
    metrics: [avg_acc, last_acc, forgetting]
