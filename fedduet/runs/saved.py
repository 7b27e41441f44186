"""A run that also saves what each client predicts with. docs/formats.md describes the files."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from fedduet.backbone.jobs import CONFIG, WEIGHTS
from fedduet.core.compute import AUTO, Compute
from fedduet.core.files import Format, atomic
from fedduet.federation.state import State, under, within
from fedduet.runs.checkpoint import Keeper
from fedduet.runs.jobs import CHECKPOINT, Models
from fedduet.runs.train import Training

FORMAT = Format("fedduet-model", 1)
BACKBONE = "backbone"


@dataclass(frozen=True)
class SavedClient:
    facts: dict[str, Any]
    state: State
    message: State
    """Its last download."""
    anchors: Tensor | None

    def write(self, path: Path) -> None:
        tensors = under("state", self.state) | under("message", self.message)
        tensors |= {} if self.anchors is None else {"anchors": self.anchors}
        arrays = {name: value.numpy() for name, value in tensors.items()}
        FORMAT.write_arrays(path, arrays | {"facts": json.dumps(self.facts)})

    @classmethod
    def read(cls, path: Path) -> Self:
        arrays = FORMAT.read_arrays(path)
        with FORMAT.reading(path):
            facts = json.loads(arrays.pop("facts").item())
        tensors = {name: torch.tensor(value) for name, value in arrays.items()}
        state, message = within("state", tensors), within("message", tensors)
        return cls(facts, state, message, tensors.get("anchors"))


def build(job: Models, results: Path, compute: Compute = AUTO) -> None:
    run, folder = job.run, job.output(results).parent
    with Keeper(folder / CHECKPOINT) as keeper:
        (training := Training(run, results, keeper, compute)).finish()
        if not run.output(results).exists():  # tables may have been made from it
            training.write(run.output(results))
        for name in (CONFIG, WEIGHTS):
            with atomic(folder / BACKBONE / name) as scratch:
                shutil.copyfile(run.weights.output(results).with_name(name), scratch)
        federation, setup = training.federation, training.federation.method.setup
        facts = {
            "method": run.method,
            "settings": run.settings,
            "seed": run.partition.seed,
            "classes": list(setup.classes),
            "seen": training.tasks[-1].seen,
            "clients": setup.clients,
            "tasks": setup.tasks,
            "stream": setup.stream,
            "white": training.images.store.manifest.get("white"),
            "template": run.template,
        }
        for client in reversed(range(setup.clients)):  # the first is the job's output
            message = dict(federation.deployed[client])
            saved = SavedClient(facts, federation.clients[client], message, setup.anchors)
            saved.write(folder / f"client{client}.npz")
