from itertools import pairwise

import numpy as np
import pytest

from fedduet.check.world import TASKS
from fedduet.data.splits import split
from fedduet.data.store import Store
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import method_names
from tests.trial import read_owners

LABELS = np.repeat(np.arange(20), 50)


@pytest.mark.parametrize("scheme", ["iid", "beta0.5", "beta0.001"])
def test_shards_are_disjoint_complete_and_the_same_for_every_method(tmp_path, scheme):
    plan = Plan({"train_per_class": 7, "test_per_class": 1}, tmp_path)
    (job,) = {plan.run(method, "digits", scheme, 5, 42).partition for method in method_names()}
    owners, store = read_owners(ensure(job, tmp_path)), Store(job.data.output(tmp_path))
    assert (owners[store.is_test] == -1).all()
    assert set(owners[~store.is_test]) == set(range(5))  # one owner each: disjoint and complete
    other_seed = plan.run("fedavg", "digits", scheme, 5, 43).partition
    assert (read_owners(ensure(other_seed, tmp_path)) != owners).any()


def test_the_loop_hands_each_training_image_to_one_client(world):
    shards = world.trial("zeroshot", (20, 0, 16)).shards(TASKS[1])
    rows = np.concatenate([shard.rows for shard in shards])
    assert sorted(rows) == world.store.rows([3, 4, 5], test=False).tolist()
    assert (world.store.labels[shards[2].rows] == 3 + shards[2].labels.numpy()).all()


@pytest.mark.parametrize("clients", [1, 3, 7, 2000])
def test_iid_shards_are_even(clients):
    assert (
        np.ptp(
            np.bincount(split(LABELS, clients, None, np.random.default_rng(0)), minlength=clients)
        )
        <= 1
    )


def test_skew_grows_as_beta_falls():
    def largest_share(beta):
        owners = split(LABELS, 5, beta, np.random.default_rng(0))
        return np.mean([np.bincount(owners[label == LABELS]).max() / 50 for label in range(20)])

    shares = [largest_share(beta) for beta in (None, 0.5, 0.1, 0.01)]
    assert all(a + 0.05 < b for a, b in pairwise(shares))


def test_extreme_skew_leaves_clients_empty_without_retrying():
    owners = split(LABELS, 500, 1e-4, np.random.default_rng(0))
    assert len(owners) == len(LABELS)
    assert 0 <= owners.min() <= owners.max() < 500
    assert len(set(owners)) < 50


def test_500_clients_at_beta_001_take_one_draw_for_each_class():
    class Counting(np.random.Generator):
        draws = 0

        def dirichlet(self, alpha):
            self.draws += 1
            return super().dirichlet(alpha)

    owners = split(np.arange(50_000) % 100, 500, 0.01, rng := Counting(np.random.PCG64(0)))
    assert rng.draws == 100
    assert 0 <= owners.min() <= owners.max() < 500
