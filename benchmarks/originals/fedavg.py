"""`fedavg:released`, through the trainer in the Fed-Duet authors' first commit."""

import copy
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import open_clip
import torch
import yaml
from torch import Tensor, nn

from benchmarks.originals.ours import (
    BATCH,
    CLIENTS,
    LOGITS,
    MERGE,
    NAMES,
    PER_TASK,
    SHARDS,
    small_clip,
)
from benchmarks.originals.stand_ins import Bench
from fedduet.check.world import TASKS


class Model(nn.Module):
    """Plain open_clip, called as their CLIP is."""

    def __init__(self) -> None:
        super().__init__()
        self.clip = small_clip()

    def forward(self, pixels: Tensor, texts: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        return self.clip.get_logits(pixels, texts)[0], None


def fedavg(run: Bench) -> None:
    """The rate is constant, and every image is used."""
    ours, rounds = run.ours, run.ours.settings.rounds
    run.without("omegaconf", "clip", "clip.tokenizer")
    code = import_module("continual_clip.Fedavg")
    run.replace(code.utils, "cosine_lr", lambda *_: lambda step: None)
    run.replace(code.FedAvgTrainer, "evaluate_clients", lambda _: None)
    run.replace(code, "sample_iid", lambda *_: [range(size) for size in SHARDS])
    file = run.folder / "configs" / "CIFAR_100_FedDuet_Incremental_20_iid.yaml"
    template = yaml.safe_load(file.read_bytes())["prompt_template"]
    texts = open_clip.tokenize([template.format(name) for name in NAMES])
    config = SimpleNamespace(num_clients=CLIENTS, com=rounds, client_epochs=1, batch_size=BATCH)
    config.lr, config.device, config.scenario = ours.settings.lr, "cpu", "class"
    config.increment, config.use_moe, config.use_MoE_Adapters = PER_TASK, False, False
    model = Model()
    for number, task in enumerate(TASKS):
        given = (MagicMock(), None, number, texts[list(task.classes)])
        run.replace(code, "DataLoader", MagicMock())
        trainer = code.FedAvgTrainer(config, model, copy.deepcopy(model), *given)
        batches = (ours.batches(number, client) for client in range(CLIENTS))
        # Their loop shifts the labels in place, so each pass needs copies.
        trainer.clients_loaders = [Copies((x, y, y) for x, y in own) for own in batches]
        trainer.train()
        # The keys' bias changes no output, so its gradient is pure rounding, which Adam magnifies.
        weights = {f"model/{n}": p for n, p in model.named_parameters() if "in_proj_bias" not in n}
        run.note(MERGE, (number, rounds - 1), weights)
        with torch.no_grad():
            logits, _ = model(ours.test_batch(number)[0], texts[list(task.seen)])
        run.note(LOGITS, (number, 0), {"": logits})


class Copies(list[tuple[Tensor, ...]]):
    def __iter__(self) -> Any:
        return iter(copy.deepcopy(self[:]))
