import math

import pytest
import torch

from fedduet.check.world import TASKS, changed
from fedduet.methods.fedclip import contrastive


def test_attention_is_a_distribution_and_uniform_attention_is_zero_shot(world):
    trial = world.trial("fedclip").learn()
    features = torch.from_numpy(world.features["image"][trial.test_rows()])
    attention = trial.method.attention(features)
    assert (attention > 0).all()
    torch.testing.assert_close(attention.sum(dim=1), torch.ones(len(features)))

    zero_shot = trial.backbone.logits(
        features, trial.method.template(TASKS[0].seen, "a picture of a")
    )
    uniform = {n: v * (not n.startswith("2.")) for n, v in trial.server.items()}
    torch.testing.assert_close(trial.logits(message=uniform), zero_shot)
    assert not torch.allclose(trial.logits(), zero_shot, atol=1e-2)


def test_the_loss_by_hand():
    scores = torch.tensor([[3.0, 1.0], [3.0, 1.0]]).log()
    rows, columns = -(math.log(3 / 4) + math.log(1 / 4)) / 2, math.log(2)
    assert contrastive(scores) == pytest.approx((rows + columns) / 2)


def test_repeated_labels_stay_negatives(world):
    trial = world.trial("fedclip", (8,), epochs=20, weight_decay=0)
    shard, turn = trial.shards(TASKS[0])[0], trial.turn()
    shard.labels.zero_()
    trial.method.train({}, trial.server, shard, turn)
    assert turn.notes["contrastive"] >= math.log(8) - 1e-6


def test_a_batch_of_one_is_skipped(world):
    trial = world.trial("fedclip", (1,))
    assert not changed(trial.train(), trial.server)


def test_small_and_large_clients_weigh_equally(world):
    trial = world.trial("fedclip", (2, 34), rounds=1).learn()
    small, large = (trial.uploads(client)[-1]["0.weight"] for client in range(2))
    assert not torch.allclose(small, large)
    torch.testing.assert_close(trial.server["0.weight"], (small + large) / 2)
