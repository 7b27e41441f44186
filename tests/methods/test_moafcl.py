import pytest
import torch

from fedduet.check.world import TASKS, changed
from fedduet.federation.examples import Examples
from fedduet.federation.state import average, within

GROUPS = (0, 0, 1, 1)
"""The one class that each client holds."""


def grouped_shards(trial):
    rows = [
        trial.images.store.rows([label], test=False)[c % 2 :: 2] for c, label in enumerate(GROUPS)
    ]
    return [Examples(trial.images, own, trial.images.store.labels[own]) for own in rows]


@pytest.fixture
def grouped(world):
    trial = world.trial("moafcl", (6,) * 4, rounds=1, gate_epochs=100)
    trial.federation.learn(TASKS[0], grouped_shards(trial))
    trial.learned = 1
    return trial


def adapters(trial):
    return [trial.method.adapter_of(trial.server, client) for client in range(4)]


def test_two_groups_of_clients_give_two_adapters(grouped):
    a, b, c, d = adapters(grouped)
    assert a == b != c == d
    for adapter, members in ((a, (0, 1)), (c, (2, 3))):
        uploads = [u for m in members for u in grouped.uploads(m) if "body.weight" in u]
        assert not changed(within(adapter, grouped.server), average(uploads))


def test_the_gate_routes_held_out_images_to_their_groups_adapter(world, grouped):
    for client in (0, 2):
        rows = world.store.rows([GROUPS[client]], test=True)
        routes = grouped.method.route(torch.from_numpy(world.features["mean11"][rows]))
        assert (routes == grouped.server[f"target/{client}"]).all()


def test_later_tasks_follow_the_gate_and_leave_an_unchosen_adapter(grouped):
    first, before = adapters(grouped), dict(grouped.server)
    shards = grouped_shards(grouped)
    grouped.federation.learn(TASKS[1], [shards[2], shards[3], shards[2], shards[3]])
    assert adapters(grouped) == [first[2]] * 4
    moved = {name.rsplit("/", 1)[0] for name in changed(before, grouped.server)}
    assert first[2] in moved
    assert first[0] not in moved


def test_an_image_is_scored_by_the_adapters_of_its_batch(world, grouped):
    rows, (own, _, other, _) = world.store.rows([0], test=True), adapters(grouped)
    message = grouped.deployed()

    def reads(adapter, rows):
        altered = message | {f"{adapter}/head.bias": message[f"{adapter}/head.bias"].flip(0) * 9}
        return not grouped.logits(rows, message=altered)[0].equal(grouped.logits(rows)[0])

    assert reads(own, rows)
    assert not reads(other, rows)
    assert reads(other, world.store.rows([0, 1], test=True))


def test_a_client_uploads_a_bounded_number_of_features(world):
    trial = world.trial("moafcl", (3, 30), gate_examples=10).learn()
    assert [len(u["features"]) for u in trial.uploads() if "features" in u] == [3, 10]
