"""The baselines against values that benchmarks/originals took from their original code."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.originals.ours import SETTINGS, Ours, projections


@pytest.mark.reference
@pytest.mark.parametrize("method", SETTINGS)
def test_it_computes_what_its_original_computed(method):
    theirs = json.loads((Path(__file__).parents[1] / "samples" / "originals.json").read_text())
    ours = Ours(method)
    assert len(theirs[method]) >= 2
    for value in theirs[method]:
        what, place = value["what"], tuple(value["place"])
        own = ours.scaled(what, place, ours.found(what, place, value["names"].split(" ")))
        gap = np.subtract(projections(own), value["projections"])
        assert np.sqrt(np.mean(gap**2)) < value["limit"], what
