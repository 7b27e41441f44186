import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import norm
from sklearn.linear_model import Ridge

from fedduet.check.world import tiny_model
from fedduet.data.splits import split
from fedduet.federation.examples import Examples
from fedduet.methods._privacy import gaussian_sigma
from fedduet.methods._triangle import pack, unpack
from fedduet.methods.fed_moments import OPENING_SHARES, SHARES
from tests.trial import World


@pytest.mark.parametrize(("clients", "beta"), [(1, None), (5, 0.1), (3, 1.0)])
def test_it_equals_the_pooled_solution_under_any_partition(world, clients, beta):
    trial = world.trial("fed_moments", (0,) * clients, penalty=3)
    train, owners = ~world.store.is_test, np.full(len(world.store), -1)
    labels = world.store.labels[train]
    owners[train] = split(labels, clients, beta, np.random.default_rng(0))
    for task in trial.tasks:
        trial.federation.learn(task, trial.federation.shards(task, trial.images, owners))

    def unit(x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    names = ("last1", "last3", "mean11", "mean5")
    layers = unit(np.stack([world.features[name][train] for name in names], 1).astype(float))
    x = unit(layers - layers[labels < 3].mean(axis=0)).reshape(len(labels), -1) / 2
    scale = np.sqrt(np.square(x).mean(axis=0))
    pooled = Ridge(3, fit_intercept=False).fit(x / scale, np.eye(9)[labels]).coef_ / scale
    assert np.abs(trial.server["weights"].numpy() - pooled).max() < 0.01 * np.abs(pooled).max()


@pytest.mark.parametrize("stream", ["domain", "task"])
def test_it_learns_other_streams(tmp_path, stream):
    trial = World(tmp_path, tiny_model(), stream=stream).trial("fed_moments", (18, 18))
    assert trial.learn(3).score() > 90


def test_the_texts_count_as_far_as_they_are_right_on_the_training_images(world):
    trial = world.trial("fed_moments", (18, 18))
    task, store = trial.tasks[0], world.store
    images = F.normalize(torch.from_numpy(world.features["image"]))
    rows = store.task_rows(task, test=False)
    means = torch.stack([images[rows][store.labels[rows] == c].mean(0) for c in task.classes])
    texts = F.normalize(means)[[0, 1, 1]]  # the third class is never named
    trial.method.texts = lambda classes: texts
    right = np.mean((images[rows] @ texts.T).argmax(1).numpy() == store.labels[rows])
    assert 0.4 < right < 0.9
    weight = (right - 1 / 3) / (1 - 1 / 3) * (1 + 96 / 12)
    message = trial.learn().deployed()
    without = trial.logits(message=message | {"text_weight": torch.tensor(0.0)})
    expected = weight * images[trial.test_rows()] @ texts.T
    torch.testing.assert_close(trial.logits() - without, expected, atol=1e-4, rtol=0)


def test_a_triangle_takes_two_bytes_an_entry_and_loses_little():
    x = torch.randn(200, 30, generator=torch.Generator().manual_seed(0)).double() * torch.arange(30)
    message = pack(gram := x.T @ x, torch.int16)
    assert message["triangle"].nbytes == 30 * 31
    assert (unpack(message) - gram).abs().max() < gram.max() / 2**15


@pytest.mark.parametrize("epsilon", [0.1, 1, 8])
def test_the_noise_is_the_least_that_gives_delta(epsilon):
    sigma = gaussian_sigma(epsilon, 1e-5)
    x = np.linspace(0, 12 * sigma, 400_001)
    excess = norm.pdf(x, 1, sigma) - np.exp(epsilon) * norm.pdf(x, 0, sigma)
    assert np.trapezoid(excess.clip(min=0), x) == pytest.approx(1e-5, rel=1e-3)


@pytest.mark.parametrize("task", [0, 1])
def test_one_image_moves_all_that_is_sent_by_the_calibrated_amount_at_most(world, task):
    trial = world.trial("fed_moments", (9,), epsilon=1, repeatable_noise=True).learn()
    method, turn, release = trial.method, trial.turn(task), trial.method.release
    shard = trial.shards(turn.task)[0]

    def statistics(kept):
        found = {}
        method.release = lambda values, turn: found.update(values) or release(values, turn)
        part = Examples(trial.images, shard.rows[kept], shard.labels.numpy()[kept])
        method.opening()[0].work({}, {}, part, turn)
        method.train({}, method.send(trial.server, turn), part, turn)
        return found

    whole = statistics(np.arange(9))
    assert set(whole) == set(SHARES) | (set() if task else set(OPENING_SHARES))
    for image in range(9):
        rest = statistics(np.delete(np.arange(9), image))
        moves = {name: float((whole[name] - rest[name]).double().norm()) for name in whole}
        assert 0.99 < max(moves.values()) < 1 + 1e-9
    budget = sum(method.sigma(name, turn) ** -2 for name in whole)
    assert budget == pytest.approx(gaussian_sigma(1, 1e-5) ** -2)


@pytest.mark.parametrize("repeatable", [False, True])
def test_every_upload_is_noised_and_the_seed_does_not_give_the_noise_away(world, repeatable):
    first, second = (
        world.trial("fed_moments", (9,), epsilon=8, repeatable_noise=repeatable).learn().uploads()
        for _ in range(2)
    )
    equal = {a[name].equal(b[name]) for a, b in zip(first, second, strict=True) for name in a}
    assert equal == {repeatable}
