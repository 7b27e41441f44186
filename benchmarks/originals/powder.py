"""Powder, through the functions that the script of piaohongming/Powder calls, in its order.

The script itself fixes the datasets and draws which clients move on, so the loop here is ours.
"""

import ast
import copy
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from benchmarks.originals.ours import CLIENTS, LOGITS, MERGE, PER_TASK, UPLOAD, Ours
from benchmarks.originals.stand_ins import Bench, first_head, use_clips_tower
from fedduet.check.world import TASKS
from fedduet.federation.state import under

EVERYONE = list(range(CLIENTS))
CLASSES = PER_TASK * len(TASKS)
ROWS = {
    client: [[client * CLASSES + label for label in task.classes] for task in TASKS]
    for client in EVERYONE
}
"""In their head, each client's task has rows of its own."""
RECIPE = "--prompt_flag codap_2d_v2 --method cprompt_powder_v2 --learning_rate 0.005"
"""From their README."""
PARTS = {"prompt": "p", "key": "k", "mask": "a"}


class Dataset:
    """Holds the batches that were asked for last."""

    def __init__(self, ours: Ours) -> None:
        self.ours = ours

    def getTrainData(self, rows: list[int], *_: Any, **__: Any) -> None:
        client, label = divmod(rows[0], CLASSES)
        batches = self.ours.batches(label // PER_TASK, client, None if rows[1:] else label)
        self.batches = [(None, pixels, labels + client * CLASSES) for pixels, labels in batches]


def constants(run: Bench) -> dict[str, Any]:
    """The dictionary `params` of their script."""
    script = ast.parse((run.folder / "fl_main_hard.py").read_bytes())
    assigned = (line for line in script.body if isinstance(line, ast.Assign))
    return next(
        ast.literal_eval(a.value) for a in assigned if ast.unparse(a.targets[0]) == "params"
    )


def components(model: Any, slot: int) -> dict[str, list[Tensor]]:
    """One block after the other."""
    return {
        part: [getattr(model.prompt, f"e_{name}_share_{block}").data[slot] for block in (4, 5, 6)]
        for part, name in PARTS.items()
    }


def powder(run: Bench) -> None:
    """All clients move on to each task. Tests have no client id, and a class's logit is the mean
    over the clients' rows."""
    ours, settings, slots = run.ours, run.ours.settings, CLIENTS * len(TASKS)
    run.without("dataloaders", "dataloaders.utils", "iCIFAR100")
    models, server = import_module("models_Cprompt.vit_coda_p_hard"), import_module("Fed_utils")
    learners, data = import_module("prompt_hard"), Dataset(ours)
    for module in (models, learners):
        run.replace(module, "DataLoader", lambda dataset, **_: dataset.batches)
    rows = CLIENTS * CLASSES
    run.command_line(f"{RECIPE} --numclass {rows} --class_per_task {PER_TASK}")
    options, first = import_module("option").args_parser(), first_head(ours, rows)
    options.tasks_global, options.num_clients = settings.rounds, CLIENTS
    use_clips_tower(run, models, "CodaPrompt_2d_v2", device=0, args=options)
    sizes = [slots, 10, settings.components, 8, 0, 0, 6, 10, 8]
    model = models.vit_pt_imnet_hard(
        rows,
        prompt_flag=options.prompt_flag,
        prompt_param=sizes,
        device=0,
        num_clients=CLIENTS,
        class_distribution=ROWS,
        class_distribution_real=ROWS,
        class_distribution_proportion=ROWS,
        params=constants(run),
        args=options,
    )
    model.fc.fc, model.prompt.topk_com = first_head(ours, rows), model.params["topk_for_task"]
    training = (None, 0, settings.epochs, options.learning_rate, data, model, options.imbalance)
    clients = [
        learners.DualPrompt_hard(rows, options.prompt_flag, sizes, 0, *training) for _ in ROWS
    ]
    same = {number: number for number in range(rows)}  # no slots or classes are joined
    signatures: list[dict[int, Any]] = [{} for _ in range(5)]

    def weights(model: Any, task: int, client: int) -> dict[str, Tensor]:
        found = components(model, task * CLIENTS + client)
        head, own = model.fc.fc, ROWS[client][task]
        learned = {"weight": (head.weight - first.weight)[own], "bias": head.bias[own]}
        return {part: torch.stack(blocks) for part, blocks in found.items()} | learned

    def open_task(task: int) -> None:
        model.Incremental_learning(task)
        for slot in range(task * CLIENTS, (task + 1) * CLIENTS):
            for part, blocks in components(model, slot).items():
                starts = ours.servers[task][f"slot/{slot}/{part}"]
                for theirs, start in zip(blocks, starts, strict=True):
                    theirs.copy_(start)

    opened: list[int] = []
    for done in range(len(TASKS) * settings.rounds):
        task, round_ = divmod(done, settings.rounds)
        if round_ == 0:
            open_task(task)
        present: Any = (EVERYONE, EVERYONE, [], data, round_ == 0, task, clients, opened)
        model.updateweight_with_promptchoosing(*present, *signatures, same, same, options, done)
        opened = list(range(CLIENTS * (task + 1)))
        model.prompt.trained_task_id, model.prompt.global_task_id_real = opened, same
        seen = sorted(row for own in ROWS.values() for part in own[: task + 1] for row in part)
        model.set_global_class_min_output(seen, seen)
        uploads = []
        for client in EVERYONE:
            turn: Any = (EVERYONE, clients, client, model, task, None, done, [], None, same, same)
            uploads.append(server.local_train_cprompt(*turn)[0])
            run.note(UPLOAD, (task, round_, client), weights(clients[client].model, task, client))
        uploaded: Any = (
            uploads,
            [1] * CLIENTS,
            EVERYONE,
            ROWS,
            task,
            [task] * CLIENTS,
            [],
            CLIENTS,
        )
        rest = (*[None] * 5, same, same, opened, seen, clients, EVERYONE, None)
        model.load_state_dict(server.FedAvg_our_v1(*uploaded, copy.deepcopy(model), *rest))
        merged: dict[str, Tensor] = {}
        for client in EVERYONE:
            merged |= under(f"slot/{task * CLIENTS + client}", weights(model, task, client))
        run.note(MERGE, (task, round_), merged)
        correlation = model.prompt.weight[: len(opened), : len(opened)]
        run.note("the correlation of the slots", (task,), {"correlation": correlation})
        logits = model(ours.test_batch(task)[0]).unflatten(1, (CLIENTS, CLASSES)).mean(dim=1)
        run.note(LOGITS, (task, 0), {"": logits[:, : PER_TASK * (task + 1)]})
