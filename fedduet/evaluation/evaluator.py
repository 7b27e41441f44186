"""The one evaluator. It keeps raw counts, ranks and sums; every metric is derived later."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from fedduet.data.partition import apportion
from fedduet.data.stream import Task
from fedduet.errors import UserError
from fedduet.federation.examples import INFERENCE_BATCH, Examples, Images
from fedduet.federation.jobs import Protocol
from fedduet.federation.method import Predictor
from fedduet.federation.record import Count
from fedduet.seeds import derive


class Scores(NamedTuple):
    """One model on one stream: logits [N, K], and unit image and true-class text features."""

    logits: np.ndarray
    image: np.ndarray
    text: np.ndarray


def deal(
    labels: np.ndarray, owners: np.ndarray, clients: int, protocol: Protocol, seed: int
) -> np.ndarray:
    """Which client scores which test image: bool [clients, rows]. Test rows have owner -1."""
    shares = np.zeros((clients, len(labels)), dtype=bool)
    dealt = 0
    for label in np.unique(labels).tolist():
        own = labels == label
        rows = derive(seed, "deal", label).permutation(np.flatnonzero(own & (owners < 0)))
        if protocol == "full":
            shares[:, rows] = True
        elif protocol == "matched":
            trained = np.bincount(owners[own & (owners >= 0)], minlength=clients)
            shares[apportion(len(rows), trained), rows] = True
        else:  # each class starts where the last stopped, so remainders favour no client
            shares[(dealt + np.arange(len(rows))) % clients, rows] = True
            dealt += len(rows)
    return shares


class Evaluator:
    def __init__(
        self, images: Images, owners: np.ndarray, clients: int, protocol: Protocol, seed: int
    ) -> None:
        self.images, self.seed = images, seed
        self.shares = deal(images.store.labels, owners, clients, protocol, seed)
        self.counts: list[Count] = []
        self.arrays: dict[str, np.ndarray] = {}

    def score(self, task: Task, predictor: Callable[[int], Predictor], personal: bool) -> float:
        """Score all seen tasks after `task`, and return the pooled accuracy in per cent.

        The stream is shuffled: in class order, a batch would tell some methods its task.
        """
        store = self.images.store
        rows = derive(self.seed, "stream", task.index).permutation(store.rows(task.seen, test=True))
        labels = store.labels[rows]
        truth = (labels[:, None] == np.array(task.seen)).argmax(axis=1)
        shares = self.shares[:, rows]
        correct = np.zeros_like(shares)

        streams = shares if personal else np.atleast_2d(shares.any(axis=0))
        for model, own in enumerate(streams):
            if own.any():
                scores = self._predict(predictor(model), rows[own], truth[own])
                scorers = slice(model, model + 1) if personal else slice(None)
                correct[scorers, own] = scores.logits.argmax(axis=1) == truth[own]
                kept = retrieval(scores, truth[own])
                self.arrays |= {f"{task.index}/{model}/{name}": v for name, v in kept.items()}

        for index, classes in enumerate((*task.past, task.classes)):
            scored = shares & np.isin(labels, classes)
            self.counts += [
                Count(step=task.index, task=index, client=c, correct=right.sum(), total=own.sum())
                for c, (own, right) in enumerate(zip(scored, scored & correct, strict=True))
            ]
        return 100 * float(correct[shares].mean())

    def _predict(self, predict: Predictor, rows: np.ndarray, truth: np.ndarray) -> Scores:
        stream = Examples(self.images, rows)
        labels = torch.from_numpy(truth).to(stream.device)
        parts = []
        for batch in stream.batches(INFERENCE_BATCH):
            logits, image, text = predict(batch)
            matched = text[labels[batch.index]]
            parts.append((logits, F.normalize(image, dim=-1), F.normalize(matched, dim=-1)))
        scores = Scores(*(torch.cat(part).cpu().numpy() for part in zip(*parts, strict=True)))
        if not np.isfinite(scores.logits).all():
            raise UserError("the method's logits are not finite. Lower its lr under `settings`.")
        return scores


def retrieval(scores: Scores, truth: np.ndarray) -> dict[str, np.ndarray]:
    """What recall (Eq. 11) and alignment (Eq. 12) need. A rank counts the better candidates."""
    logits = scores.logits
    matched = logits[np.arange(len(truth)), truth]
    present = np.unique(truth)
    best = np.array([matched[truth == label].max() for label in present])
    return {
        "image_to_text_ranks": (logits > matched[:, None]).sum(axis=1, dtype=np.int32),
        "text_to_image_ranks": (logits[:, present] > best).sum(axis=0, dtype=np.int32),
        "image_sum": scores.image.sum(axis=0, dtype=np.float64),
        "text_sum": scores.text.sum(axis=0, dtype=np.float64),
        "matched_sum": np.asarray((scores.image * scores.text).sum(dtype=np.float64)),
    }
