"""How much of CLIP's generality is left: zero-shot accuracy on a dataset that was never seen."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedduet.data.stream import Task
from fedduet.evaluation.evaluator import Evaluator
from fedduet.federation.examples import Images
from fedduet.federation.loop import Federation
from fedduet.federation.method import Method
from fedduet.federation.settings import About


def retained(
    kind: type[Method[Any]], trained: Federation, about: About, unseen: Images
) -> dict[str, Any]:
    """The final models choose among all the names of `unseen`, on its dealt test images."""
    store, clients = unseen.store, len(trained.clients)
    setup = replace(trained.method.setup, classes=store.classes)
    renamed = Federation(kind, trained.settings, setup, trained.seed)
    renamed.clients, renamed.deployed = trained.clients, trained.deployed
    owners = np.where(store.is_test, -1, 0)
    evaluator = Evaluator(unseen, owners, clients, "dealt", trained.seed, about)
    evaluator.score(Task(tuple(range(len(store.classes)))), renamed.predictor)
    correct, total = evaluator.counts.array[:, 3:].sum(axis=0).tolist()
    return {"label": store.manifest["label"], "correct": correct, "total": total}
