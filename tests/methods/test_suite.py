"""The suite's own checks can fail, and the built-in methods declare what it relies on."""

import numpy as np
import pytest

from fedduet.check.elsewhere import ELSEWHERE, Elsewhere
from fedduet.check.plugin import uses_gradients
from fedduet.check.suite import leaks
from fedduet.core.errors import UserError
from fedduet.federation.method import Method
from fedduet.methods.fedduet import FedDuet
from fedduet.plugins.registry import method_names


def test_the_papers_methods_and_the_references_are_registered():
    assert len(method_names()) == 18
    assert [name for name in method_names() if not uses_gradients(name)] == [
        "fed_moments",
        "fed_ridge",
        "zeroshot",
    ]


def test_a_method_that_trains_in_no_round_is_refused(world):
    class Forgetful(Method):
        def train(self, client, message, shard, turn):
            return {}

    with pytest.raises(UserError, match="Forgetful defines `train`, but no number of rounds"):
        world.trial("zeroshot", kind=Forgetful).learn()


def test_a_leak_would_be_seen(world):
    class Leaky(FedDuet):
        def train(self, client, message, shard, turn):
            reply = super().train(client, message, shard, turn)
            return {**reply, "extra": client["model/semantic.context"].flatten().clone()}

    assert leaks(world.trial("fedduet", kind=Leaky), "") == {"model/semantic.context"}


@pytest.mark.every_method(gradient=True)
def test_first_weights_are_drawn_on_the_host(world, method):
    """A GPU has a generator of its own, so the seed would start from another model there."""
    drawn_there = []

    class Draws(Elsewhere):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            if function.__name__.endswith(("uniform_", "normal_")) and self.holds(result):
                drawn_there.append(tuple(result.shape))
            return result

    with Draws():
        world.trial(method, (4,), device=ELSEWHERE, rounds=1).learn()
    assert not drawn_there


@pytest.mark.parametrize("method", ["moafcl", "fedweit", "fedknow"])
def test_the_declared_exceptions_are_scored_on_a_shuffled_stream(world, method, monkeypatch):
    trial, streams = world.trial(method).learn(3), []
    judge, tasks = trial.evaluator(), world.store.labels // 3
    predict = judge._predict
    monkeypatch.setattr(judge, "_predict", lambda *a: streams.append(tasks[a[1]]) or predict(*a))
    trial.score(judge)
    assert trial.about.batch_dependent
    assert streams
    assert all(np.count_nonzero(np.diff(own)) > len(own) / 3 for own in streams)
