"""pFedMoAP, through its whole script in ljaiverson/pFedMoAP."""

import os
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import yaml
from torch import Tensor

from benchmarks.originals.ours import CLIENTS, LOGITS, MERGE, NAMES, PER_TASK, SHARDS, UPLOAD
from benchmarks.originals.stand_ins import Bench, layers, load, their_clip
from fedduet.check.world import TASKS
from fedduet.federation.state import under

UNUSED = "prettytable gdown torch.utils.tensorboard Dassl.dassl.data "
UNUSED += "Dassl.dassl.modeling Dassl.dassl.evaluation"


class Node(SimpleNamespace):
    """As much of yacs's CfgNode as their configuration uses."""

    def clone(self, *_: Any) -> "Node":
        return self

    set_new_allowed = merge_from_list = freeze = clone

    def keys(self) -> Any:
        return vars(self).keys()

    def merge_from_file(self, path: str) -> None:
        self._merge(yaml.safe_load(Path(path).read_bytes()))

    def _merge(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if isinstance(value, dict):
                vars(self).setdefault(name, Node())._merge(value)
            else:
                setattr(self, name, value)


def pfedmoap(run: Bench) -> None:
    """It has no tasks, so its loaders move on to the next as its rounds pass. A client inherits
    nothing from the one before it, the rate is constant, and experts are from the last round."""
    ours, rounds = run.ours, run.ours.settings.rounds
    uploads: dict[tuple[int, int], Tensor] = {}
    run.without(*UNUSED.split(), **{"yacs.config": SimpleNamespace(CfgNode=Node)})
    run.without_pkg_resources()
    os.environ["PROJECT"] = "."  # where it would keep downloads
    main, code = import_module("federated_main"), import_module("trainers.pfedmoap")
    run.replace(main, "setup_logger", lambda _: None)
    run.replace(code, "build_lr_scheduler", lambda *_: None)
    run.replace(code.clip, "tokenize", import_module("open_clip").tokenize)
    run.loss_on_the_tasks_classes()
    design = dict.fromkeys(("vision_depth", "language_depth", "vision_ctx", "language_ctx"), 0)
    design_and_trainer = design | {"trainer": "PromptFL"}
    clip = their_clip(code.clip.build_model, design_and_trainer)
    run.replace(code, "load_clip_to_cpu", lambda _: clip)

    def gate(trainer: Any) -> dict[str, Tensor]:
        g = trainer.model.gating
        return layers(query=g.W_q, key=g.W_k, value=g.W_v, output=g.W_o)

    @run.around(main, "build_trainer")
    def _(plain: Any, config: Any) -> Any:
        config.INPUT.SIZE = (16, 16)
        data = import_module("Dassl.dassl.data").DataManager.return_value
        data.dataset.classnames = NAMES
        data.fed_train_loader_x_dict = [SimpleNamespace(dataset=range(size)) for size in SHARDS]
        trainer = plain(config)
        trainer.model.prompt_learner.ctx.data = ours.servers[0]["global/context"].clone()
        trainer.evaluator = MagicMock()
        trainer.evaluator.evaluate.return_value = {"accuracy": 1, "error": 0, "f1": 1}
        return trainer

    @run.around(code.PFEDMOAP, "train")
    def _(plain: Any, trainer: Any, idx: int, global_epoch: int, is_fed: bool) -> None:
        client, done = int(idx), global_epoch
        task, round_ = divmod(done, rounds)
        batches = [
            {"img": pixels, "label": labels} for pixels, labels in ours.batches(task, client)
        ]
        trainer.fed_train_loader_x_dict[client] = batches
        trainer.optim_p.state.clear()
        trainer.optim_g.state.clear()
        if done <= 1:
            load(gate(trainer), ours.method.initial)
        if done:
            peers = [peer for peer in range(CLIENTS) if peer != client]
            trainer.download_nonlocal_ctx([uploads[done - 1, peer] for peer in peers])
        plain(trainer, idx=idx, global_epoch=done, is_fed=is_fed)
        uploads[done, client] = trainer.model.prompt_learner.ctx.detach().clone()
        weights = under("gate", gate(trainer)) | {"context": uploads[done, client]}
        run.note(UPLOAD, (task, round_, client), weights)

        def score(logits: Tensor, _: Tensor) -> None:
            run.note(LOGITS, (task, client), {"": logits[:, : PER_TASK * (task + 1)]})

        pixels, labels = ours.test_batch(task)
        trainer.fed_test_loader_x_dict = {client: [{"img": pixels, "label": labels}]}
        trainer.evaluator.process = score

    @run.around(main, "average_weights")
    def _(plain: Any, *given: Any, **named: Any) -> Tensor:
        merged = plain(*given, **named)
        run.note(MERGE, divmod(max(uploads)[0], rounds), {"global/context": merged})
        return merged

    lengths = f"--round {rounds * len(TASKS)} --local_epochs {ours.settings.epochs}"
    run.command_line(f"--num_users {CLIENTS} --gating_embed_dim 16 {lengths}")
    options = main.get_args()
    options.config_file = run.folder / "configs" / "trainers" / "PFEDMOAP" / "vit_b16.yaml"
    options.dataset_config_file = ""
    main.main(options)
