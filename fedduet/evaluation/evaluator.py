"""The one evaluator. It keeps raw counts, ranks and sums; every metric is derived later."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from fedduet.core.errors import Diverged
from fedduet.core.seeds import derive
from fedduet.data.splits import apportion
from fedduet.data.stream import Classes, Task
from fedduet.evaluation.tallies import Inspection, Retrieval, Scores
from fedduet.federation.counts import Counts, Protocol
from fedduet.federation.examples import INFERENCE_BATCH, Examples, Images
from fedduet.federation.method import Predictor
from fedduet.federation.predictors import ClientPredictor
from fedduet.federation.settings import About

Predictors = Callable[[int, Classes], Predictor]
"""From a client and the candidate classes to its classifier."""
CHUNK = 50 * INFERENCE_BATCH
"""The most images whose scores are held at once."""


def deal(
    labels: np.ndarray,
    owners: np.ndarray,
    clients: int,
    protocol: Protocol,
    seed: int,
    present: Sequence[int] = (),
) -> np.ndarray:
    """Which client scores which test image: bool [clients, rows]. Test rows have owner -1.

    If some clients are `present`, the others get none.
    """
    shares = np.zeros((clients, len(labels)), dtype=bool)
    takers, dealt = np.array(present or range(clients)), 0
    for label in np.unique(labels).tolist():
        of_class = labels == label
        rows = derive(seed, "deal", label).permutation(np.flatnonzero(of_class & (owners < 0)))
        if protocol == "full":
            shares[takers[:, None], rows] = True
        elif protocol == "matched":
            trained = np.bincount(owners[of_class & (owners >= 0)], minlength=clients)[takers]
            if trained.any():  # otherwise the class has not arrived yet
                shares[takers[apportion(len(rows), trained)], rows] = True
        else:  # each class starts where the last stopped, so remainders favour no client
            shares[takers[(dealt + np.arange(len(rows))) % len(takers)], rows] = True
            dealt += len(rows)
    return shares


def _chunks(wanted: np.ndarray) -> list[np.ndarray]:
    """The places at which `wanted` is true, in pieces of at most CHUNK."""
    places = np.flatnonzero(wanted)
    return np.split(places, range(CHUNK, len(places), CHUNK))


class Evaluator:
    def __init__(
        self,
        images: Images,
        owners: np.ndarray,
        clients: int,
        protocol: Protocol,
        seed: int,
        about: About,
    ) -> None:
        self.images, self.seed, self.about = images, seed, about
        self._deal = partial(deal, images.store.labels, owners, clients, protocol, seed)
        self.shares, self._first = self._deal(), 0
        self.personal = about.personal
        """Whether the latest scoring found that clients have models of their own."""
        self.counts = Counts()
        self.arrays: dict[str, np.ndarray] = {}

    def deal_among(self, present: Sequence[int]) -> None:
        """From now on, only these clients are scored."""
        self.shares, self._first = self._deal(present), present[0]

    def score(self, task: Task, predictors: Predictors, final: bool = False) -> float:
        """Score all seen tasks after `task`, and return the pooled accuracy in per cent."""
        rows, origins = self._stream(task)
        shares = self.shares[:, rows]
        correct, retrieval = np.zeros_like(shares), Retrieval(len(shares))
        inspection = Inspection(origins) if final and self.about.inspected else None
        for client, places, scores in self._passes(task, rows, origins, predictors):
            correct[client, places] = scores.logits.argmax(axis=1) == scores.truth
            if task.stream != "task":  # where each task has its own candidates, there is no gallery
                retrieval.add(client, scores)
            if inspection:
                inspection.add(places, scores)
        self.arrays |= retrieval.arrays(f"task/{task.index}")
        self.arrays |= inspection.arrays() if inspection else {}

        self._count(task, shares, origins, correct)
        return 100 * float(correct[shares].mean())

    def sample(self, task: Task, predictors: Predictors, size: int) -> float:
        """The accuracy on a fixed sample of the seen test images. Nothing is kept of it."""
        rows, origins = (values[:size] for values in self._stream(task))
        passes = self._passes(task, rows, origins, predictors)
        right = [scores.logits.argmax(axis=1) == scores.truth for *_, scores in passes]
        return 100 * float(np.concatenate(right).mean())

    def forfeit(self, tasks: Sequence[Task]) -> None:
        """Count every answer after each of `tasks` as wrong, in place of all that was counted."""
        self.counts = Counts()
        for task in tasks:
            rows, origins = self._stream(task)
            shares = self.shares[:, rows]
            self._count(task, shares, origins, np.zeros_like(shares))

    def _count(
        self, task: Task, shares: np.ndarray, origins: np.ndarray, correct: np.ndarray
    ) -> None:
        for index in range(task.index + 1):
            scored = shares & (origins == index)
            keys = [(task.index, index, client) for client in range(len(shares))]
            self.counts += np.column_stack([keys, (scored & correct).sum(1), scored.sum(1)])

    def trace(self, task: Task, predictors: Predictors, round_: int) -> None:
        """Keep an inspected method's retrieval after a round of the first task."""
        if self.about.inspected and task.index == 0:
            retrieval = Retrieval(len(self.shares))
            for client, _, scores in self._passes(task, *self._stream(task), predictors):
                retrieval.add(client, scores)
            self.arrays |= retrieval.arrays(f"round/{round_}")

    def _stream(self, task: Task) -> tuple[np.ndarray, np.ndarray]:
        """The seen test rows and their tasks, shuffled: in order, a batch would betray its task."""
        origins = np.full(len(self.images.store), -1)
        for seen in task.so_far:
            origins[self.images.store.task_rows(seen, test=True)] = seen.index
        rows = derive(self.seed, "stream", task.index).permutation(np.flatnonzero(origins >= 0))
        return rows, origins[rows]

    def _passes(
        self, task: Task, rows: np.ndarray, origins: np.ndarray, predictors: Predictors
    ) -> Iterator[tuple[int, np.ndarray, Scores]]:
        """Each client's scores, piece by piece, with their places in the stream.

        One pass serves all clients for as long as the predictor shows no sign of being personal.
        """
        shares, self.personal = self.shares[:, rows], self.about.personal
        exams = [(task.seen, origins >= 0)]
        if task.stream == "task":
            exams = [(seen.classes, origins == seen.index) for seen in task.so_far]
        for classes, included in exams:
            left = included & shares.any(axis=0)
            if left.any() and not self.personal and task.stream != "task":
                predict = predictors(self._first, classes)
                for places in _chunks(left):
                    if self._notice_personal(predict):
                        break
                    scores = self._predict(predict, rows[places], classes)
                    if self._notice_personal(predict):  # it may read its state only now
                        break
                    left[places] = False
                    for client, share in enumerate(shares[:, places]):
                        if share.any():
                            yield client, places[share], Scores(*(part[share] for part in scores))
            for client, share in enumerate(shares & left):
                if share.any():
                    predict = predictors(client, classes)
                    for places in _chunks(share):
                        yield client, places, self._predict(predict, rows[places], classes)
                    self._notice_personal(predict)

    def _notice_personal(self, predict: Predictor) -> bool:
        if not self.personal and isinstance(predict, ClientPredictor):
            self.personal = predict.is_personal
        return self.personal

    def _predict(self, predict: Predictor, rows: np.ndarray, classes: Classes) -> Scores:
        truth = (self.images.store.labels[rows, None] == np.array(classes)).argmax(axis=1)
        stream = Examples(self.images, rows)
        labels = torch.from_numpy(truth).to(stream.device)
        parts = []
        for batch in stream.batches(INFERENCE_BATCH):
            logits, image, text, routing = predict(batch)
            image, text = (F.normalize(x, dim=-1) for x in (image, text[labels[batch.index]]))
            parts.append((logits, image, text, logits[:, :0] if routing is None else routing))
        scores = Scores(
            truth, *(torch.cat(part).cpu().numpy() for part in zip(*parts, strict=True))
        )
        if not np.isfinite(scores.logits).all():
            raise Diverged("the method's logits are not finite. Lower its lr under `settings`.")
        return scores
