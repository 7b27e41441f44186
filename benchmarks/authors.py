"""Holds `fedduet:released` to the authors' code: python -m benchmarks.authors CHECKOUT.

Both get the same small weights, batches and scripted randomness, for two tasks of four rounds.
CHECKOUT is their repository at 6f1f255. It is imported from there, and nothing of it is kept.
"""

import argparse
import copy
import io
import json
import sys
from collections import defaultdict
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.lockstep import (
    CLASSES,
    SETTINGS,
    SHARDS,
    TASKS,
    Ours,
    Trace,
    condensed,
    note,
    scripted,
    small_clip,
)
from fedduet.core.files import write_text

TOLERANCE = 1e-4
FUSION = {"query": "W_q", "key": "W_k", "value": "W_v", "output": "W_o"}


def blocks(model: Any) -> dict[str, Any]:
    towers = {"image": model.visual.transformer, "text": model.transformer}
    return {
        f"towers.{name}.{{}}.{i}": block
        for name, tower in towers.items()
        for i, block in enumerate(tower.resblocks)
    }


def in_our_layout(model: Any) -> dict[str, Tensor]:
    weights = {"semantic.context": model.prompt_learner.ctx}
    for ours, theirs in FUSION.items():
        layer = getattr(model.fusion_gating, theirs).named_parameters()
        weights |= {f"semantic.fusion.{ours}.{name}": value for name, value in layer}
    for place, block in blocks(model).items():
        weights[place.format("router") + ".weight"] = block.router_list[0].T
        weights[place.format("router") + ".noise"] = block.w_noise_list[0].T
        for kind, adapters in (("local", block.adaptmlp_list), ("shared", block.shared_expert)):
            joined = {
                "down.weight": torch.cat([adapter.down_proj.weight for adapter in adapters]),
                "down.bias": torch.cat([adapter.down_proj.bias for adapter in adapters]),
                "up": torch.cat([adapter.up_proj.weight for adapter in adapters], dim=1),
                "up_bias": torch.stack([adapter.up_proj.bias for adapter in adapters]),
            }
            weights |= {f"{place.format(kind)}.{name}": value for name, value in joined.items()}
    return weights


def their_model(ours: Ours, config: Any) -> Any:
    """Only the adapters' random start is copied. What starts at zero is left to them."""
    model = import_module("clip.model").build_model(small_clip().state_dict(), cfg=config)
    for place, block in blocks(model).items():
        for kind, adapters in (("local", block.adaptmlp_list), ("shared", block.shared_expert)):
            first = ours.method.initial[f"{place.format(kind)}.down.weight"].chunk(len(adapters))
            for adapter, weight in zip(adapters, first, strict=True):
                adapter.down_proj.weight.data.copy_(weight)
    return model


class ByTask:
    def __init__(self, ours: Ours) -> None:
        labels, count = torch.from_numpy(ours.labels), sum(SHARDS)
        parts = zip(ours.pixels.split(count), labels.split(count), strict=True)
        self._tasks = [
            TensorDataset(pixels, part_labels, 0 * part_labels) for pixels, part_labels in parts
        ]

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, tasks: slice) -> TensorDataset:
        return self._tasks[tasks][0]


def watched(code: Any, ours: Ours, trace: Trace) -> type:
    class Trainer(code.FedDuetTrainer):
        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments)
            # Beside a GPU, the global model moves to the CPU, and no longer shares this tensor.
            context = self.global_model.prompt_learner.ctx
            context.data = context.data.clone()
            self.gate.net.load_state_dict(ours.gates[self.task_id])

        def _train_client(self, client: int, *rest: Any) -> Any:
            metrics, summary = super()._train_client(client, *rest)
            place = (self.task_id, self.current_round, client)
            note(trace, "a client's weights after a round", place, in_our_layout(self.client_model))
            note(trace, "summary", place, {"": summary})
            return metrics, summary

        def _update_gate_network(self) -> None:
            super()._update_gate_network()
            task, round_ = self.task_id, self.current_round
            when = round_ if round_ < SETTINGS.rounds - 1 else "end"
            note(trace, "weights after a merge", (task, when), in_our_layout(self.global_model))
            note(trace, "gate after a round", (task, round_), self.gate.net.state_dict())

        def evaluate_clients(self) -> None:
            """It only writes a log."""

    return Trainer


def import_theirs(checkout: Path) -> Any:
    if not (checkout / "cil" / "continual_clip" / "FedDuet.py").is_file():
        sys.exit(f"{checkout} has no cil/continual_clip/FedDuet.py.")
    sys.path.insert(0, str(checkout / "cil"))
    sys.modules.setdefault("omegaconf", MagicMock())  # only their configuration files need it
    # Their __init__.py imports a file that they did not release, so it is passed over.
    package = sys.modules.setdefault("continual_clip", ModuleType("continual_clip"))
    package.__path__ = [str(checkout / "cil" / "continual_clip")]
    return import_module("continual_clip.FedDuet")


def theirs(code: Any, ours: Ours) -> Trace:
    trace = Trace()
    config = SimpleNamespace(
        **{"lr": 3e-4, "num_experts": 8, "top_k": 2, "client_epochs": 1, "device": "cpu"},
        **{"com": SETTINGS.rounds, "batch_size": SETTINGS.batch_size, "num_clients": len(SHARDS)},
        **{"ffn_num": SETTINGS.bottleneck, "gating_embed_dim": 16, "gate_hidden_dim": 64},
        increment=len(TASKS[0].classes),
        init_pool_by_kmeans=False,  # their run does not find its file of names
    )
    model, data, first = their_model(ours, config), ByTask(ours), ours.method.initial
    context = first["semantic.context"].clone()
    fusion = {
        f"{their_layer}.{name}": first[f"semantic.fusion.{layer}.{name}"]
        for layer, their_layer in FUSION.items()
        for name in ("weight", "bias")
    }
    shards = dict(enumerate([range(SHARDS[0]), range(SHARDS[0], sum(SHARDS))]))
    replaced = [
        (code, "FedDuetTrainer", watched(code, ours, trace)),
        (code, "sample_iid", lambda *_: shards),
        (
            code,
            "DataLoader",
            lambda d, **k: DataLoader(d, k["batch_size"], drop_last=k["drop_last"]),
        ),
        (code.random, "sample", lambda pool, count: list(pool[:count])),
        # From a GPU, .cpu() copies. Their averaging relies on that.
        (Tensor, "cpu", Tensor.clone),
    ]
    with ExitStack() as stack:
        for owner, name, stand_in in replaced:
            stack.enter_context(patch.object(owner, name, stand_in))
        for manager in (
            scripted(trace),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            stack.enter_context(manager)
        for task in TASKS:
            names = [CLASSES[label] for label in task.classes]
            model, context, fusion, *_ = code.fedduet_train(
                model.train(),
                data,
                data,
                config,
                names,
                task.index,
                copy.deepcopy(model),
                context,
                fusion,
            )
            model.update_prompt_learner(context, [CLASSES[label] for label in task.seen])
            with torch.no_grad():
                trace[f"test logits|{task.index}"] = model.eval()(ours.pixels[:8])[0]
    return trace


def report(gaps: dict[str, list[float]], heading: str) -> None:
    print(f"| Value | Times compared | {heading} |\n|---|---|---|")
    for what, found in gaps.items():
        print(f"| {what} | {len(found)} | {max(found):.1e} |")
    if not all(gap <= TOLERANCE for found in gaps.values() for gap in found):
        sys.exit(f"A difference is above {TOLERANCE}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write their values for a test")
    options = parser.parse_args()
    code, ours = import_theirs(options.checkout), Ours()
    reference = theirs(code, ours)
    if set(reference) != set(ours.trace):
        sys.exit(f"The two sides took other steps: {sorted(set(reference) ^ set(ours.trace))[:3]}")
    gaps = defaultdict(list)
    for key, value in reference.items():
        gaps[key.partition("|")[0]].append(float((ours.trace[key] - value).abs().max()))
    report(gaps, "Largest difference")
    if options.save:
        write_text(options.save, json.dumps(condensed(reference), indent=1) + "\n")


if __name__ == "__main__":
    main()
