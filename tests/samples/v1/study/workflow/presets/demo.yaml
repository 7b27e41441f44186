# The whole pipeline on any laptop, with no download: a tiny model on pairs of handwritten digits.
backbone: demo
datasets: [digits, digit_domains, digit_tasks]
partitions: [iid, beta0.1]
tasks: [5]
seeds: [42]
train_per_class: 16
test_per_class: 10
rounds: 2
optimisers: original
device: cpu
threads: 1
settings:
  # At their default of 3e-5 these methods would hardly move in so few steps.
  fedavg: &full {lr: 1.0e-3}
  fedprox: *full
  fed_ewc: *full
  fed_lwf: *full
  fedduet: &fedduet {lr: 1.0e-2, semantic_lr: 3.0e-4}
  local_only: *fedduet
