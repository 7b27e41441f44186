"""Twelve small runs through `fedduet make` and `api.train`: python -m benchmarks.start_up.

Each starts a new process and an empty folder. The times are processor seconds, children included.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from fedduet.backbone.fetch import save
from fedduet.backbone.pretrain import PREPROCESS
from fedduet.check.world import ARCHITECTURE, tiny_model

METHODS, SEEDS = ["fed_ridge", "fedclip", "fedduet", "zeroshot"], [1, 2, 3]
SMALL = {"datasets": "digits", "partitions": "iid", "tasks": 2, "rounds": 2, "train_per_class": 10}
SCRIPT = f"""
import yaml
from fedduet import api

for method in {METHODS}:
    for seed in {SEEDS}:
        api.train(method, seed=seed, config=yaml.safe_load(open("config.yaml")))
"""


def main() -> None:
    calls = {"api.train": ["-c", SCRIPT], "fedduet make": ["-m", "fedduet", "make", "table1"]}
    for name, arguments in calls.items():
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, "model")
            save(model, tiny_model(), ARCHITECTURE, PREPROCESS)
            config = {"backbone": f"local-dir:{model}", "methods": METHODS, "seeds": SEEDS}
            Path(folder, "config.yaml").write_text(yaml.dump(config | SMALL | {"threads": 1}))
            before = sum(os.times()[2:4])
            subprocess.run(
                [sys.executable, *arguments], cwd=folder, check=True, capture_output=True
            )
            runs = len(list(Path(folder).glob("results/runs/*/*/*/record.json")))
            print(f"{name}: {runs} runs in {sum(os.times()[2:4]) - before:.1f} s")


if __name__ == "__main__":
    main()
