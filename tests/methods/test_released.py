"""`fedduet:released` against values that benchmarks/authors.py took from the authors' code."""

import json
from pathlib import Path

import pytest
import torch

from benchmarks.lockstep import Ours, condensed
from fedduet.check.elsewhere import ELSEWHERE, Elsewhere
from fedduet.check.suite import Waits, assert_finite
from fedduet.methods.fedduet import METHOD
from fedduet.methods.fedduet.settings import RELEASED


def test_it_computes_what_the_authors_code_computed():
    theirs = json.loads((Path(__file__).parents[1] / "samples" / "authors.json").read_text())
    ours = condensed(Ours().trace)
    assert list(ours) == list(theirs)
    for what, values in theirs.items():
        assert ours[what] == pytest.approx(values, abs=5e-4), what


def test_it_suits_a_gpu(world):
    counts = []
    for epochs in (1, 2):
        trial = world.trial("fedduet", (4,), epochs=epochs, **RELEASED).learn()
        with Waits() as waits:
            trial.learn()
        counts.append(waits.count)
    assert counts[0] == counts[1]
    with Elsewhere():
        world.trial("fedduet", (4, 4), device=ELSEWHERE, **RELEASED).learn().score()
    for precision in (torch.bfloat16, torch.float16):
        (trial := world.trial("fedduet", (1, 9), **RELEASED)).backbone.precision = precision
        assert_finite(trial.learn())


def test_a_subclass_changes_both_readings(world):
    class Silent(METHOD):
        def summary(self, shard, turn):
            return 0 * super().summary(shard, turn)

    for settings, width in (({}, 32), (RELEASED, 8)):
        trial = world.trial("fedduet", kind=Silent, **settings)
        assert not trial.train()["summary"].any()
        assert trial.method.model.semantic.fusion.query.in_features == width
