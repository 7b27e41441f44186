"""One run, from its stored inputs to its record."""

import importlib
import logging
import platform
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedduet.backbone.anchors import read_anchors
from fedduet.backbone.clip import Backbone
from fedduet.backbone.device import choose_device, device_name
from fedduet.backbone.features import read_features
from fedduet.data.partition import read_owners
from fedduet.data.store import Store
from fedduet.evaluation.evaluator import Evaluator
from fedduet.federation.examples import Images
from fedduet.federation.jobs import Run
from fedduet.federation.loop import Federation
from fedduet.federation.method import Setup
from fedduet.federation.record import ARRAYS, FORMAT, Record

log = logging.getLogger(__name__)
DATA_FACTS = ("label", "official", "stream", "n_train", "n_test")
LIBRARIES = ("torch", "torchvision", "open_clip_torch", "numpy", "pillow", "scikit-learn")


def build(job: Run, results: Path) -> None:
    split, device = job.partition, choose_device()
    backbone = Backbone.load(job.weights.output(results).parent, device, job.mixed_precision)
    store = Store(job.data.output(results))
    owners = read_owners(split.output(results))
    features = partial(read_features, job.features.output(results)) if job.features else None
    anchors = torch.from_numpy(read_anchors(job.anchors.output(results))) if job.anchors else None
    images = Images(store, backbone, features)

    module = importlib.import_module(f"fedduet.methods.{job.method}")
    setup = Setup(
        backbone, store.classes, split.clients, split.tasks, anchors, store.manifest["stream"]
    )
    federation = Federation(module.METHOD, module.Settings(**job.settings), setup, split.seed)
    evaluator = Evaluator(images, owners, split.clients, job.evaluation, split.seed, module.ABOUT)
    environment = _environment(backbone)
    log.info("%s: on %s, in %s", job.name, environment["device"], environment["precision"])

    seconds = {"training": 0.0, "evaluation": 0.0}
    for task in (tasks := store.tasks(split.tasks)):
        started = time.perf_counter()
        trace = partial(evaluator.trace, task, partial(federation.preview, task))
        federation.learn(task, federation.shards(task, images, owners), trace)
        trained = time.perf_counter()
        accuracy = evaluator.score(task, federation.predictor, final=task is tasks[-1])
        seconds["training"] += trained - started
        seconds["evaluation"] += time.perf_counter() - trained
        log.info("%s: task %d of %d, %.2f%%", job.name, task.index + 1, split.tasks, accuracy)

    held = np.zeros((split.clients, len(store.classes)), dtype=np.int32)
    np.add.at(held, (owners[~store.is_test], store.labels[~store.is_test]), 1)
    arrays = evaluator.arrays | {"partition": held[:, list(tasks[-1].seen)]}
    FORMAT.write_arrays(job.output(results).with_name(ARRAYS), arrays)
    Record(
        key=job.key,
        run=job.model_dump(mode="json"),
        data={
            **{name: store.manifest[name] for name in DATA_FACTS},
            "classes_seen": [len(task.seen) for task in tasks],
        },
        counts=evaluator.counts,
        exchanges=federation.log,
        memory={
            "peak_bytes": federation.peak_memory,
            "kind": "cuda allocator" if device.type == "cuda" else "resident",
        },
        seconds=seconds,
        environment=environment,
    ).write(job.output(results))


def _environment(backbone: Backbone) -> dict[str, Any]:
    return {
        "device": device_name(backbone.device),
        "precision": "bfloat16" if backbone.bfloat16 else "float32",
        "python": platform.python_version(),
        "libraries": {name: version(name) for name in LIBRARIES},
    }
