"""Short runs that show whether a method's result depends on anything but its states and seeds."""

from collections.abc import Callable, Sequence

import numpy as np

from fedduet.data.stream import Task
from fedduet.federation.examples import Examples, Images
from fedduet.federation.loop import Federation
from fedduet.federation.state import State, under

Start = Callable[[], tuple[Federation, Images]]
"""Makes a new federation on a backbone of its own, as a new process would."""

REPEATING = (
    "two runs with the same seed differ. The usual cause is a generator that the method makes "
    "without a seed, such as np.random.default_rng(). Draw from turn.rng."
)
RESUMING = (
    "a run that is stopped and resumed differs from one that is left alone. The usual cause is "
    "that the method keeps something on `self` or in a global variable from one call to the next, "
    "such as a memory for each client, an optimiser, or a module that it does not `restore`. Put "
    "whatever must outlast a call in `client` or `server`."
)
CLIENT_ORDER = (
    "the result depends on the order in which clients work. The usual cause is that a client "
    "trains its download in place, so that the next one starts from the trained values. Copy it "
    "first, with `restore` or `.to(self.device, copy=True)`. Or else a module on `self` carries "
    "one client's weights over to the next."
)


class _Stop(Exception):
    """Ends a short run at a point where a real one could be saved."""


def broken_rule(start: Start, tasks: Sequence[Task], owners: np.ndarray) -> str | None:
    """The rule that the method breaks, with its usual cause, or None."""
    plain = _outcome(start, tasks, owners)
    if _agree(plain, _outcome(start, tasks, owners, backwards=True, stopping=True)):
        return None
    if not _agree(plain, _outcome(start, tasks, owners)):
        return REPEATING
    if not _agree(plain, _outcome(start, tasks, owners, backwards=True)):
        return CLIENT_ORDER
    return RESUMING


def _outcome(
    start: Start,
    tasks: Sequence[Task],
    owners: np.ndarray,
    backwards: bool = False,
    stopping: bool = False,
) -> State | None:
    """The last states, and each client's logits. None if a resumed method misses what it kept."""
    federation, images = start()
    rounds_done, was_resumed = 0, False

    def after_round(round_: int) -> None:
        nonlocal rounds_done
        rounds_done = round_ + 1

    def after_client(share: float) -> None:
        if stopping:
            raise _Stop

    left = list(tasks)
    try:
        while left:
            if backwards:
                federation.order = range(len(federation.clients))[::-1]
            shards = federation.shards(left[0], images, owners)
            try:
                federation.learn(left[0], shards, after_round, rounds_done, None, after_client)
            except _Stop:
                states, facts = federation.states(), federation.facts()
                federation, images = start()
                federation.restore(states, facts)
                was_resumed = True
            else:
                left, rounds_done = left[1:], 0
        return _states_and_logits(federation, images, tasks[-1], owners)
    except (AttributeError, LookupError, TypeError):
        if was_resumed:
            return None
        raise


def _states_and_logits(
    federation: Federation, images: Images, task: Task, owners: np.ndarray
) -> State:
    found = under("server", federation.server)
    rows = np.flatnonzero(owners >= 0)[:2]
    for client, state in enumerate(federation.clients):
        batch = next(Examples(images, rows).batches(len(rows)))
        found |= under(f"client/{client}", state)
        found[f"logits/{client}"] = federation.predictor(client, task.seen)(batch).logits
    return found


def _agree(these: State | None, those: State | None) -> bool:
    """Up to rounding, since a tensor's place in memory can change the order of a sum."""
    if these is None or those is None or these.keys() != those.keys():
        return False
    return all(
        value.shape == those[name].shape
        and value.double().allclose(those[name].double(), rtol=1e-5, atol=1e-7, equal_nan=True)
        for name, value in these.items()
    )
