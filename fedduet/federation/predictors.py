"""A method's predictor as the evaluator calls it: seeded, checked, and watched."""

from collections import UserDict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from fedduet.data.stream import Classes
from fedduet.federation.boundary import check_prediction
from fedduet.federation.examples import Batch
from fedduet.federation.method import Method, Prediction
from fedduet.federation.seeding import seeded
from fedduet.federation.state import Message, State, same_entries


class WatchedState(UserDict[str, Tensor]):
    """A copy of a client's state that notices any look at it, even one that finds nothing."""

    def __init__(self, state: Message) -> None:
        self._entries, self.was_read = dict(state), False

    @property
    def data(self) -> State:  # type: ignore[override]
        self.was_read = True
        return self._entries

    def copy(self) -> State:  # type: ignore[override]
        return dict(self.data)

    __copy__ = copy  # type: ignore[assignment]


class ClientPredictor:
    """One client's classifier. `download` gives what it and the `others` predict with."""

    def __init__(
        self,
        method: Method[Any],
        seed: int,
        client: int,
        state: State,
        download: Callable[[int], Message],
        classes: Classes,
        others: Iterable[int] = (),
    ) -> None:
        self._method, self._classes, self._state = method, classes, WatchedState(state)
        self._purpose, self._batches = (seed, "predictor", client, len(classes)), 0
        message = download(client)
        self._downloads_differ = cache(
            lambda: not all(same_entries(message, download(other)) for other in others)
        )
        with torch.no_grad(), seeded(method.device, *self._purpose):
            self._predict = method.predictor(cast(State, self._state), message, classes)

    def __call__(self, batch: Batch) -> Prediction:
        self._batches += 1
        with torch.no_grad(), seeded(self._method.device, *self._purpose, self._batches):
            found = self._predict(batch)
        check_prediction(self._method, found, len(batch), len(self._classes))
        return found

    @property
    def is_personal(self) -> bool:
        """Whether another client might have answered the batches so far differently."""
        return self._state.was_read or self._downloads_differ()
