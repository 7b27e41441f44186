# A check of all methods on real images that a CPU can afford. Its backbone is too small, and its
# sample too biased, for any conclusion.
preset: quick
backbone: local-dir:../shared/models/mini-clip
archives: ../shared/data
verify: false
mixed_precision: false
threads: 1 # rounding, and so the counts, depend on it
partitions: [iid, beta0.1]
experiments:
  released:
    caption: Fed-Duet as the paper describes it, and as its authors released it.
    methods: [fedduet, "fedduet:released", zeroshot]
    metrics: [avg_acc, last_acc, forgetting]
    partitions: beta0.1
  rivals:
    caption: Fed-Duet and its closest rivals at three seeds.
    methods: [fedavg, fedprox, fed_ewc, pfedmoap, moafcl, fedduet, zeroshot, fed_ridge]
    partitions: iid
    seeds: [42, 2005, 2026]
