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
student_data: digit_domains
student_steps: 100
device: cpu
threads: 1
settings:
  # At their default rates these methods would hardly move in so few steps.
  fedavg: &full {lr: 1.0e-3}
  fedprox: {lr: 1.0e-3, mu: 1} # at its default, the penalty is a thousandth of the loss
  fed_ewc: *full
  fed_lwf: *full
  fedclip: {lr: 1.0e-2}
  fed_cprompt: {lr: 1.0e-2}
  fedweit: {softmax: false}
  fedduet: &fedduet {lr: 1.0e-2, semantic_lr: 3.0e-4}
  local_only: *fedduet
