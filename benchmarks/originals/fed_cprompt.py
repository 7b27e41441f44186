"""Fed-CPrompt, through its whole trainer in grbagwe/Fed-CPrompt."""

from importlib import import_module
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import torch
from torch import Tensor

from benchmarks.originals.ours import CLIENTS, LOGITS, MERGE, PER_TASK, SHARDS, UPLOAD
from benchmarks.originals.stand_ins import Bench, first_head, use_clips_tower
from fedduet.check.world import TASKS
from fedduet.federation.state import under

UNUSED = "wandb torchbearer torchbearer.callbacks torch.utils.tensorboard dataloaders "
UNUSED += "dataloaders.utils fairscale.nn.checkpoint.checkpoint_activations utils.evaluate_model"
PARTS = {"prompt": "p", "key": "k", "mask": "a"}


class Dataset:
    """Holds the client and task that were asked for last."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.task = self.client = 0
        self.data = self.targets = range(1)

    def load_dataset(self, t: int, train: bool, client: int = 0) -> None:
        self.task, self.client = t, int(client)

    def __len__(self) -> int:
        return SHARDS[self.client]


def fed_cprompt(run: Bench) -> None:
    """Clients work in order, use every image, and load the average in a task's first round too.
    Their model returns one value more than their learner takes, which is left out."""
    ours, settings = run.ours, run.ours.settings
    merges: list[bool] = []
    run.without(*UNUSED.split())
    import_module("dataloaders").iCIFAR100_Fed = Dataset  # type: ignore[attr-defined]
    code, models = import_module("trainer"), import_module("models.vit_coda_p")
    use_clips_tower(run, models, "CodaPrompt")
    run.replace(torch.cuda, "set_device", lambda _: None)
    run.replace(np.random, "choice", lambda clients, *_, **__: clients)
    run.replace(code, "DataLoader", lambda data, **_: ours.batches(data.task, data.client))
    run.replace(code, "evaluate_rounds", lambda *_, **__: (0, 0, 0))
    per_task, first = settings.components // len(TASKS), first_head(ours, 100)

    def components(model: Any, task: int) -> dict[str, list[Tensor]]:
        """One block after the other."""
        rows = slice(task * per_task, (task + 1) * per_task)
        return {
            f"{task}/{part}": [getattr(model.prompt, f"e_{name}_{b}").data[rows] for b in range(5)]
            for part, name in PARTS.items()
        }

    def weights(model: Any, task: int, prefix: str, rows: slice) -> dict[str, Tensor]:
        learned = {
            "weight": (model.last.weight - first.weight)[rows],
            "bias": model.last.bias[rows],
        }
        found = {name: torch.stack(blocks) for name, blocks in components(model, task).items()}
        return found | under(prefix, learned)

    @run.around(code, "vit_pt_imnet")
    def _(plain: Any, **options: Any) -> Any:
        model = plain(**options)
        model.last = first_head(ours, 100)
        for task in range(len(TASKS)):
            for name, blocks in components(model, task).items():
                for theirs, start in zip(blocks, ours.servers[0][name], strict=True):
                    theirs.copy_(start)
        return model

    @run.around(models.ResNetZoo, "forward")
    def _(plain: Any, *given: Any, **named: Any) -> Any:
        return plain(*given, **named)[:3]

    @run.around(code.DualPrompt, "learn_batch")
    def _(plain: Any, client: Any, batches: Any, data: Dataset, **given: Any) -> Any:
        client.model.load_state_dict(given["global_model"].state_dict())
        reply = plain(client, batches, data, **given)
        place = (data.task, len(merges) % settings.rounds, data.client)
        rows = slice(PER_TASK * data.task, PER_TASK * (data.task + 1))
        run.note(UPLOAD, place, weights(client.model.module, data.task, "rows", rows))
        return reply

    @run.around(code, "federated_average")
    def _(plain: Any, *given: Any) -> Any:
        merges.append(True)
        return plain(*given)

    def test(model: Any, *_: Any, task_no: int, **__: Any) -> tuple[None, None]:
        merged = weights(model.module, task_no, "head", slice(PER_TASK * len(TASKS)))
        run.note(MERGE, (task_no, settings.rounds - 1), merged)
        logits = model.eval()(ours.test_batch(task_no)[0])[0]
        run.note(LOGITS, (task_no, 0), {"": logits[:, : PER_TASK * (task_no + 1)]})
        return None, None

    run.replace(code, "evaluate_trained_model", test)
    words = f"--gpuid 0 1 --fedMoon 3 --prompt_param {settings.components} 8 0 0 0"
    configuration = run.folder / "configs" / "cifar100.yaml"
    options = import_module("run").get_args([*words.split(), "--config", str(configuration)])
    options.wandb = options.writer = MagicMock()
    options.first_split_size = options.other_split_size = PER_TASK
    options.max_task, options.num_clients = len(TASKS), CLIENTS
    options.num_rounds, options.schedule = settings.rounds, [settings.epochs]
    code.Trainer(options, 0, [], []).train({})
