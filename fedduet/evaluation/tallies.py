"""What a run keeps of its test scores, in space that does not grow with the test set."""

from typing import NamedTuple

import numpy as np

DEPTH = 10
"""Ranks are told apart up to here: the paper's deepest recall."""
SAMPLE = 2000


class Scores(NamedTuple):
    """One model on N images. `truth` is a position among the K candidates."""

    truth: np.ndarray
    logits: np.ndarray
    image: np.ndarray
    text: np.ndarray
    """Unit features [N, D]: each image's, and its true class's."""
    routing: np.ndarray


class Retrieval:
    """What recall (Eq. 11) and alignment (Eq. 12) need, for each client's test images.

    A rank counts the better candidates, so 0 is a hit at 1.
    """

    def __init__(self, clients: int) -> None:
        self._clients = clients
        self._sums: dict[str, np.ndarray] = {}
        self._best: dict[int, np.ndarray] = {}
        self._top: dict[int, np.ndarray] = {}

    def add(self, client: int, scores: Scores) -> None:
        truth, logits, image, text, _ = scores
        matched = logits[np.arange(len(truth)), truth]
        added = {
            "image_to_text": _histogram((logits > matched[:, None]).sum(axis=1)),
            "image_sum": image.sum(axis=0, dtype=np.float64),
            "text_sum": text.sum(axis=0, dtype=np.float64),
            "matched_sum": np.asarray((image * text).sum(dtype=np.float64)),
        }
        for name, value in added.items():
            if name not in self._sums:
                self._sums[name] = np.zeros((self._clients, *value.shape), value.dtype)
            self._sums[name][client] += value
        # For each class text: the logit of its best own image, and the highest of any image.
        np.maximum.at(
            self._best.setdefault(client, np.full(logits.shape[1], -np.inf)), truth, matched
        )
        rivals = np.concatenate([self._top.get(client, logits[:0]), logits])
        self._top[client] = np.sort(rivals, axis=0)[-DEPTH:].copy()

    def arrays(self, prefix: str) -> dict[str, np.ndarray]:
        if not self._sums:
            return {}
        text_to_image = np.zeros_like(self._sums["image_to_text"])
        for client, best in self._best.items():
            ranks = (self._top[client] > best).sum(axis=0)
            text_to_image[client] = _histogram(ranks[np.isfinite(best)])
        arrays = self._sums | {"text_to_image": text_to_image}
        return {f"{prefix}/{name}": value for name, value in arrays.items()}


class Inspection:
    """The features of the stream's first images, and each task's use of the experts."""

    def __init__(self, origins: np.ndarray) -> None:
        self._origins = origins
        self._features: dict[int, np.ndarray] = {}
        self._routing: np.ndarray | None = None

    def add(self, places: np.ndarray, scores: Scores) -> None:
        early = places < SAMPLE
        self._features |= zip(places[early].tolist(), scores.image[early], strict=True)
        if self._routing is None:
            self._routing = np.zeros((self._origins.max() + 1, *scores.routing.shape[1:]), np.int64)
        np.add.at(self._routing, self._origins[places], scores.routing.astype(np.int64))

    def arrays(self) -> dict[str, np.ndarray]:
        places = sorted(self._features)
        return {
            "final/features": np.array([self._features[place] for place in places], np.float16),
            "final/tasks": self._origins[places],
            "final/routing": np.asarray(self._routing),
        }


def _histogram(ranks: np.ndarray) -> np.ndarray:
    return np.bincount(ranks.clip(max=DEPTH), minlength=DEPTH + 1)
