"""The loop, local training, and a whole run."""

import pytest
import torch

from fedduet.check.world import same
from fedduet.core.errors import UserError
from fedduet.federation.link import Link
from fedduet.federation.record import Record
from fedduet.federation.training import schedule
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan


def test_one_seed_gives_identical_counts_twice(tiny_folder, tmp_path):
    def record(folder, seed):
        config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 2, "test_per_class": 2}
        torch.manual_seed(len(folder))  # the caller's random state must not matter
        run = Plan(config, tmp_path / folder).run("fedduet", "digits", "beta0.5", 2, seed)
        return Record.read(ensure(run, tmp_path / folder))

    first, again, other = record("a", 1), record("bb", 1), record("a", 2)
    assert (first.key, first.counts, first.exchanges) == (again.key, again.counts, again.exchanges)
    assert first.exchanges != other.exchanges


def test_traffic_is_the_adapter_up_and_down_each_round(world):
    log, adapter = world.trial("fedclip").learn(2).federation.log, 4 * 2 * (32 * 32 + 32)
    # The second task's first round needs no download: clients hold the model that was scored.
    assert [entry["bytes_down"] / adapter for entry in log] == [3, 3, 3, 0, 3, 3]
    assert [entry["bytes_up"] / adapter for entry in log] == [3, 3, 0, 3, 3, 0]


def test_a_tensor_changed_in_place_travels_again():
    sent, message = [], {"w": torch.zeros(2)}
    link = Link(0, lambda way, client, payload: sent.append(list(payload)))
    link.down(message)
    link.down(message)
    message["w"] += 1
    link.down(message)
    assert sent == [["w"], [], ["w"]]


@pytest.mark.parametrize("method", ["fedclip", "moafcl", "fedknow"])
def test_the_frozen_tower_does_not_run_when_features_are_cached(world, method):
    plain, blind = world.trial(method), world.trial(method)
    blind.backbone.model.visual = None
    assert same(plain.learn(2).states(), blind.learn(2).states())


def test_random_crops_bypass_the_cache(world):
    cropped, plain = (world.trial("fedclip", (8,), random_crop=on).learn() for on in (True, False))
    assert not torch.allclose(cropped.server["0.weight"], plain.server["0.weight"], atol=1e-4)


def test_warm_up_takes_a_quarter_of_a_short_round_and_then_the_rate_decays():
    assert [schedule(step, 8, 30) for step in (0, 1, 2, 5)] == pytest.approx([0.5, 1, 1, 0.5])
    assert schedule(14, 1000, 30) == 0.5
    assert schedule(999, 1000, None) == 1


def test_divergence_stops_the_run_and_says_where(world):
    trial = world.trial("fedclip")
    trial.server["0.bias"] = trial.server["0.bias"] * torch.nan
    with pytest.raises(UserError, match="diverged in task 1, round 1, on client 0"):
        trial.learn()
