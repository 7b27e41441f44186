import numpy as np
import pytest
import torch
from scipy.optimize import nnls

from fedduet.check.world import TASKS, changed
from fedduet.methods.fedknow import method as fedknow
from fedduet.methods.fedknow.projection import project


def test_only_a_conflicting_gradient_is_turned():
    references = torch.tensor([[0.0, 1.0]])
    turned, conflict = project(torch.tensor([1.0, -1.0]), references, 0.5)
    assert conflict
    assert turned.tolist() == pytest.approx([1, 0], abs=2e-3)
    kept, conflict = project(torch.tensor([1.0, 1.0]), references, 0.5)
    assert not conflict
    assert kept.tolist() == [1, 1]


def test_a_turned_gradient_is_clipped():
    turned, _ = project(torch.tensor([300.0, -1.0]), torch.tensor([[0.0, 1.0]]), 0.5)
    assert turned.norm() == pytest.approx(50)


@pytest.mark.parametrize("count", [1, 2, 5, 11])
def test_the_projection_solves_the_quadratic_programme(count):
    rng = np.random.default_rng(count)
    for _ in range(10):
        references = rng.normal(size=(count, 20)) / 3
        gradient = rng.normal(size=20)
        gradient *= -np.sign(references[0] @ gradient)
        quadratic = references @ references.T + 1e-3 * np.eye(count)
        root = np.linalg.cholesky(quadratic)
        linear = references @ gradient + 0.5 * quadratic.sum(axis=1)
        v = nnls(root.T, -np.linalg.solve(root, linear))[0] + 0.5
        turned, _ = project(torch.tensor(gradient).float(), torch.tensor(references).float(), 0.5)
        np.testing.assert_allclose(turned, gradient + v @ references, atol=1e-4)
        assert (references @ turned.numpy() >= -1e-3 * v - 1e-4).all()


def test_the_projection_changes_the_second_task_alone(world, monkeypatch):
    trial = world.trial("fedknow").learn()
    first = dict(trial.server)
    trial.learn()
    assert any(n.get("projected_share") for e in trial.federation.log for n in e["notes"].values())
    monkeypatch.setattr(fedknow, "project", lambda g, *_: (g, torch.tensor(False)))
    plain = world.trial("fedknow").learn()
    assert not changed(first, plain.server)
    assert changed(trial.server, plain.learn().server)


def test_a_tasks_first_epoch_trains_the_head_and_the_others_the_body(world):
    trial = world.trial("fedknow", (12,), rounds=3)
    start = dict(trial.server)
    first, second, third = trial.learn().uploads()
    assert changed(start, first) == {"head.weight", "head.bias"}
    assert changed(first, second) == changed(second, third) == {"body.weight", "body.bias"}


def test_each_task_keeps_a_tenth_of_the_free_weights_for_its_teacher(world):
    trial = world.trial("fedknow", weight_decay=0).learn()
    first, client = dict(trial.clients[0]), trial.learn().clients[0]
    kept = [client["owner"] == task for task in range(2)]
    assert [int(weights.sum()) for weights in kept] == [308, 277]  # of 48 × 64
    assert trial.method.teachers(client)[-1]["body.weight"].ne(0).equal(kept[0] | kept[1])
    assert client["pack/body.weight"][kept[0]].equal(first["pack/body.weight"][kept[0]])
    assert client["pack/body.bias"].equal(first["pack/body.bias"])
    assert all(upload["body.weight"].all() for upload in trial.uploads())


def test_a_teacher_lacks_the_weights_of_later_tasks(world):
    trial = world.trial("fedknow", dropout=0, softmax=False).learn(2)
    method, client = trial.method, trial.clients[0]
    method.begin_task(client, trial.server, None, trial.turn(2))
    before = method.references(trial.batch(2), method.teachers(client), TASKS[2])
    client["pack/body.weight"] = client["pack/body.weight"] + (client["owner"] == 1)
    after = method.references(trial.batch(2), method.teachers(client), TASKS[2])
    assert (before != after).any(dim=1).tolist() == [False, False, True]


def test_the_server_takes_the_unweighted_mean(world):
    trial = world.trial("fedknow", (2, 30), rounds=1).learn()
    small, large = (trial.uploads(client)[-1]["head.bias"] for client in range(2))
    torch.testing.assert_close(trial.server["head.bias"], (small + large) / 2)
