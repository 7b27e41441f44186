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
from fedduet.core.seeds import derive
from fedduet.federation.examples import INFERENCE_BATCH, Examples
from fedduet.federation.predictors import ClientPredictor
from fedduet.federation.state import State, under, within
from fedduet.runs.checkpoint import Checkpointer
from fedduet.runs.jobs import CHECKPOINT, Models
from fedduet.runs.train import Training
from fedduet.runs.used_entries import UsedEntries

FORMAT = Format("fedduet-model", 3)
BACKBONE = "backbone"
WATCHED_IMAGES = 2000
"""The most test images on which a predictor is watched for the entries that it uses."""


@dataclass(frozen=True)
class SavedClient:
    facts: dict[str, Any]
    state: State
    message: State
    """Its last download."""
    anchors: Tensor | None

    def write(self, path: Path) -> None:
        tensors = under("state", self.state) | under("message", self.message)
        if self.anchors is not None:
            tensors["anchors"] = self.anchors
        arrays = {name: value.numpy() for name, value in tensors.items()}
        FORMAT.write_arrays(path, arrays | {"facts": json.dumps(self.facts)})

    @classmethod
    def read(cls, path: Path) -> Self:
        arrays = FORMAT.read_arrays(path)
        with FORMAT.reading(path):
            facts = json.loads(arrays.pop("facts").item())
        tensors = {name: torch.tensor(value) for name, value in arrays.items()}
        # A predictor may ask whether an entry is there, without using it.
        tensors |= {name: torch.empty(0) for name in facts.get("unused", ())}
        state, message = within("state", tensors), within("message", tensors)
        return cls(facts, state, message, tensors.get("anchors"))


def build(job: Models, results: Path, compute: Compute = AUTO) -> None:
    run, folder = job.run, job.output(results).parent
    with Checkpointer(folder / CHECKPOINT) as checkpointer:
        training = Training(run, results, checkpointer, compute)
        training.finish()
        if not run.output(results).exists():  # tables may have been made from it
            training.write(run.output(results))
        for name in (CONFIG, WEIGHTS):
            with atomic(folder / BACKBONE / name) as scratch:
                shutil.copyfile(run.weights.output(results).with_name(name), scratch)
        setup = training.federation.method.setup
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
            "underscores": run.underscores,
        }
        for client in reversed(range(setup.clients)):  # the first is the job's output
            used, unused = _split_by_use(training, client)
            state, message = within("state", used), within("message", used)
            saved = SavedClient(facts | {"unused": unused}, state, message, setup.anchors)
            saved.write(folder / f"client{client}.npz")


def _split_by_use(training: Training, client: int) -> tuple[State, list[str]]:
    """The entries that the client's predictor uses on test images, and the names of the others.

    A model is made to be shared, and the others may be private, as a memory of images is.
    """
    federation, task = training.federation, training.tasks[-1]
    entries = under("state", federation.clients[client])
    entries |= under("message", federation.deployed[client])
    entries = {name: value.clone() for name, value in entries.items()}
    state, message = within("state", entries), within("message", entries)
    rows = training.images.store.rows(task.seen, test=True)
    rows = derive(federation.seed, "saved").permutation(rows)[:WATCHED_IMAGES]
    with UsedEntries(entries) as used:
        predict = ClientPredictor(
            federation.method, federation.seed, client, state, lambda _: message, task.seen
        )
        for batch in Examples(training.images, rows).batches(INFERENCE_BATCH):
            predict(batch)
            if used.names == entries.keys():
                break
    unused = [name for name in entries if name not in used.names]
    return {name: value for name, value in entries.items() if name in used.names}, unused
