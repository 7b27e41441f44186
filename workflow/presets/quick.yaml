# A first real table on one GPU: the paper's backbone on a random sample of CIFAR-100.
datasets: [cifar100]
tasks: [5]
seeds: [42]
train_per_class: 40
test_per_class: 20
rounds: 6
optimisers: original
student_data: tinyimagenet
student_steps: 2000
settings:
  # Rates for so few steps. Private fusion learns its client's label skew at the adapters' rate.
  fedduet: &fedduet {lr: 1.0e-3, semantic_lr: 3.0e-4}
  local_only: *fedduet
