"""Dropping blocks from both ends of both towers."""

import json
from pathlib import Path

import torch

from fedduet.backbone.clip import Backbone
from fedduet.backbone.fetch import save
from fedduet.backbone.jobs import Pruned
from fedduet.core.compute import AUTO, Compute
from fedduet.core.errors import UserError

EACH_END = 2


def build(job: Pruned, results: Path, compute: Compute = AUTO) -> None:
    whole = job.whole.output(results)
    model = Backbone.load(whole.parent, torch.device("cpu")).model
    config = json.loads(whole.read_bytes())["model_cfg"]
    for name, tower in (("vision_cfg", model.visual.transformer), ("text_cfg", model.transformer)):
        if (depth := len(tower.resblocks)) <= 2 * EACH_END:
            raise UserError(f"cannot drop {2 * EACH_END} blocks from a tower of {depth}.")
        tower.resblocks = tower.resblocks[EACH_END:-EACH_END]
        config[name]["layers"] = len(tower.resblocks)
    save(job.output(results).parent, model, config, model.visual.preprocess_cfg)
