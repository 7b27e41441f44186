import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

from fedduet.check.world import changed
from fedduet.data.splits import split
from fedduet.data.stream import class_incremental
from fedduet.federation.state import within
from fedduet.methods.fed_ridge import cross_validate


@pytest.mark.parametrize(("tasks", "random_features"), [(1, None), (3, None), (3, 80)])
def test_ridge_equals_the_pooled_solution_under_skew(world, tasks, random_features):
    trial = world.trial("fed_ridge", (0,) * 5, penalty=0.1, random_features=random_features)
    train, owners = ~world.store.is_test, np.full(len(world.store), -1)
    owners[train] = split(world.store.labels[train], 5, 0.1, np.random.default_rng(0))
    for task in class_incremental(range(9), tasks):
        trial.federation.learn(task, trial.federation.shards(task, trial.images, owners))

    x = torch.from_numpy(world.features["image"][train])
    x = F.normalize((x @ trial.method.projection).relu() if random_features else x).double()
    pooled = Ridge(0.1, fit_intercept=False).fit(x.numpy(), np.eye(9)[world.store.labels[train]])
    np.testing.assert_allclose(trial.server["weights"], pooled.coef_, atol=1e-5)
    assert sum(entry["exchange"] == "round" for entry in trial.federation.log) == tasks


def test_ridge_picks_the_penalty_that_cross_validation_on_the_images_would():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=60)
    x, y = rng.normal(size=(60, 20)) / 4 + np.eye(3, 20)[labels] / 3, np.eye(3)[labels]

    def criterion(penalty):
        hat = x @ np.linalg.solve(x.T @ x + penalty * np.eye(20), x.T)
        return np.square(y - hat @ y).sum() / (60 - np.trace(hat)) ** 2

    best = min(np.logspace(-4, 3, 29), key=criterion)
    assert 1e-3 < best < 1e2
    assert cross_validate(torch.tensor(x.T @ x), torch.tensor(y.T @ x), 60) == pytest.approx(best)


def test_local_only_learns_as_if_it_were_alone(world):
    together, alone = (world.trial("local_only", s).learn(2) for s in ((12, 12), (12, 0)))
    assert not changed(together.clients[0], alone.clients[0])
    first, second = (within("model", client) for client in together.clients)
    assert "towers.image.shared.0.up" in changed(first, second)
    assert not any(message for *_, message in together.traffic)
