"""One run from start to record: training, checkpoints, saved models, export and import."""
