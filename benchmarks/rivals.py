"""Holds STSA's and LoRM's aggregation to their authors' code.

python -m benchmarks.rivals STSA MAMMOTH, with checkouts of Yuqin-G/STSA at aaaa006 and of
aimagelab/fed-mammoth at 09a9508. Ours learns three tiny tasks, and their server's functions get
what our clients hold or send. One file of each checkout is imported, and nothing of it is kept.
"""

import argparse
import io
import runpy
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset

from benchmarks.authors import report
from fedduet.check.world import CLASSES, World, tiny_model
from fedduet.federation.state import Replies, State, within

SHARDS, GROUPS = (20, 10, 6), 2
Compared = Iterator[tuple[str, Tensor, Tensor]]
"""What it is, ours, and theirs."""


def load(path: Path, unused: str, **stand_ins: Any) -> dict[str, Any]:
    """The names in one of their files, without the modules that only their training needs."""
    if not path.is_file():
        sys.exit(f"There is no file {path}.")
    with patch.dict(sys.modules, dict.fromkeys(unused.split(), MagicMock(**stand_ins))):
        return runpy.run_path(str(path))


def stsa(checkout: Path, world: World, groups: int | None) -> Compared:
    unused = "wandb methods methods.base utils utils.inc_net utils.data_manager sklearn.metrics"
    unused += " sklearn.kernel_approximation sklearn.preprocessing sklearn.decomposition"
    code = load(checkout / "methods/STSA.py", unused, BaseLearner=object, DatasetSplit=Subset)
    solve = getattr(code["STSA"], "replace_fc_ours3" if groups else "replace_fc1")
    solve.__globals__["DataLoader"] = lambda images, **_: DataLoader(images, len(images))

    trial = world.trial("stsa", SHARDS, penalty=100, groups=groups)
    ours: Any = trial.method
    statistics, in_order = ours.statistics, SimpleNamespace(permutation=np.arange)
    ours.statistics = lambda *given: statistics(*given[:3], replace(given[3], rng=in_order))

    size, server = trial.settings.dimension, object.__new__(code["STSA"])
    server.args = {"frac": 1, "num_users": len(SHARDS), "local_bs": 1, "nb_classes": len(CLASSES)}
    server.args |= {"M": size, "ridge": trial.settings.penalty, "dummy": groups}
    server.W_rand, server._network = ours.projection, MagicMock()
    server.P, server.G = torch.zeros(size, len(CLASSES)), torch.zeros(size, size)
    server._network.fc.weight = torch.zeros(len(CLASSES), size)
    server.user_groups = np.split(np.arange(sum(SHARDS)), np.cumsum(SHARDS)[:-1])
    encoder = MagicMock(extract_vector=lambda tokens: tokens)
    encoder.eval.return_value = encoder.cuda.return_value = encoder
    for task in trial.tasks:
        shards = trial.learn().shards(task)
        with torch.no_grad():
            tokens = torch.cat([ours.token(next(s.batches(len(s)))) for s in shards])
        labels = torch.tensor(task.classes)[torch.cat([shard.labels for shard in shards])]
        with patch.object(torch, "randperm", torch.arange):
            solve(server, None, encoder, server.args, TensorDataset(labels, tokens, labels))
        name = "STSA-E" if groups else "STSA"
        yield f"{name}'s classifier", trial.server["weights"], server._network.fc.weight.data


def lorm(checkout: Path, world: World) -> Compared:
    unused = "_models _models._utils _models.lora _models.lora_pre _models.regmean _networks"
    unused += " _networks.vit utils utils.tools transformers"
    bases = {name: type(name, (), {}) for name in ("Lora", "RegMean")}
    code = load(checkout / "_models/lorm.py", unused, register_model=lambda _: lambda c: c, **bases)

    trial = world.trial("lorm", SHARDS, lr=1e-2, rank=2, rounds=4)
    ours: Any = trial.method
    keys = {layer: f"{layer}.weight" for layer in ours.layers}
    server = MagicMock(avg_type="weighted", device="cpu", run_weights_gram=None, run_gram=None)
    server.lora_keys, server.head_keys, server.gram_modules = list(keys.values()), [], list(keys)
    server.middle_names = {key: layer for layer, key in keys.items()} | {"head.weight": "head"}
    found: list[tuple[str, Tensor, Tensor]] = []

    def factors(state: Any) -> dict[str, dict[str, Tensor]]:
        return {
            f"cur_{factor}": {key: state[f"lora/{layer}.{factor}"] for layer, key in keys.items()}
            for factor in "AB"
        }

    def grams(reply: Any) -> dict[str, Tensor]:
        return {n: g if n == "head" else g.diag() for n, g in within("gram", reply).items()}

    def merge(state: State, replies: Replies, turn: Any) -> None:
        clients = [
            factors({**state, **reply})
            | {"grams": grams(reply), "num_train_samples": int(reply["count"])}
            | {"state_dict": {f"head.{n}": v for n, v in within("head", reply).items()}}
            for reply in replies.values()
        ]
        due = "BA"[turn.round % 2]
        server.configure_mock(**factors(state), cur_train_matrix=due)
        head = dict.fromkeys(("head.weight", "head.bias"), torch.empty(0))
        server.network.state_dict.return_value = head
        code["LoRM"].end_round_server(server, clients)
        type(ours).merge(ours, state, replies, turn)
        for key, merged in factors(state)[f"cur_{due}"].items():
            found.append((f"LoRM's {due}", merged, getattr(server, f"cur_{due}")[key]))
        for name, rows in within("classifier", state).items():
            found.append(("LoRM's head", rows[list(turn.task.classes)], head[f"head.{name}"]))

    def merge_task(state: State, replies: Replies, turn: Any) -> None:
        server.configure_mock(**factors(state), cur_task=turn.task.index)
        server.network.state_dict.return_value = dict.fromkeys(keys.values(), 0)
        code["LoRM"].end_task_server(server, [{"grams": grams(r)} for r in replies.values()])
        type(ours).merge_task(ours, state, replies, turn)
        if turn.task.index:
            for layer, update in within("update", ours.deploy(state, turn)).items():
                found.append(("LoRM's merged tasks", update, server.optimization_dict[keys[layer]]))

    ours.merge, ours.merge_task = merge, merge_task
    trial.learn(len(trial.tasks))
    yield from found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stsa", type=Path)
    parser.add_argument("mammoth", type=Path)
    options, gaps = parser.parse_args(), defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Tensor, "cuda", lambda tensor: tensor),
        patch.object(torch.cuda, "get_device_properties", MagicMock()) as card,
        redirect_stdout(io.StringIO()),
    ):
        card.return_value.total_memory = 1
        world = World(Path(folder), tiny_model())
        for what, ours, theirs in (
            *stsa(options.stsa, world, None),
            *stsa(options.stsa, world, GROUPS),
            *lorm(options.mammoth, world),
        ):
            gaps[what].append(float((ours - theirs).abs().max() / theirs.abs().max()))
    report(gaps, "Largest difference, relative")


if __name__ == "__main__":
    main()
