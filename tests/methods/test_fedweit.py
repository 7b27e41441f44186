import pytest
import torch

from fedduet.check.world import TASKS, changed
from fedduet.federation.state import within
from fedduet.methods.fedweit import pack, unpack


def begin(trial, task):
    trial.method.begin_task(trial.clients[0], trial.server, None, trial.turn(task, -1))


def test_a_layer_is_masked_base_plus_sparse_plus_knowledge(world):
    layer = world.trial("fedweit").method.layers["body"]
    with torch.no_grad():
        for parameter, value in ((layer.base, 4), (layer.mask, 0), (layer.sparse, 0.1)):
            parameter.fill_(value)
        layer.attention.copy_(torch.tensor([9.0, 3.0, 9.0]))
    layer.knowledge = {1: torch.full_like(layer.base, 10)}
    assert layer.weight().unique().item() == pytest.approx(0.5 * 4 + 0.1 + 3 * 10)
    assert layer.weight(threshold=0.2).unique().item() == pytest.approx(32)


def test_aggregation_changes_the_base_alone(world):
    trial = world.trial("fedweit").learn()
    own, other = (within("model", client) for client in trial.clients[:2])
    merged = trial.method.weights(trial.clients[0], trial.deployed())
    assert changed(own, merged) == {"body.base", "head.base"}
    assert {"body.sparse", "body.mask", "head.sparse", "head.mask"} <= changed(own, other)


def test_every_clients_knowledge_reaches_the_logits_and_is_constant(world):
    trial = world.trial("fedweit", softmax=False).learn()
    assert not trial.clients[0]["model/body.attention"].any()
    trial.learn()
    client, before = trial.clients[0], trial.logits()
    for peer in range(3):
        name = f"knowledge/head/{peer}/values"
        kept, client[name] = client[name], client[name] + 0.1
        assert not torch.allclose(trial.logits(), before, atol=1e-3)
        client[name] = kept
    state = dict(client)
    trial.train(task=1)
    assert (state["model/head.attention"] != client["model/head.attention"]).all()
    assert not changed(within("knowledge", state), within("knowledge", client))


def test_knowledge_is_the_thresholded_sparse_part(world):
    trial = world.trial("fedweit", sparsity=0.01).learn()
    sparse = trial.clients[2]["model/body.sparse"]
    sent = unpack(within("knowledge/body/2", trial.server), sparse.shape)
    assert sent.equal(sparse * (sparse.abs() > 0.01))
    assert 0 < trial.federation.log[-2]["notes"]["2"]["body_density"] < 1
    assert not unpack(pack(sparse, 10), sparse.shape).any()


def test_an_upload_is_the_rows_with_the_largest_masks(world):
    trial = world.trial("fedweit")
    begin(trial, 0)
    reply, mask = trial.train(), trial.clients[0]["model/body.mask"].abs()
    rows = reply["base/body/rows"]
    assert len(rows) == round(0.7 * 64)
    assert set(rows.tolist()) == set(mask.argsort()[-len(rows) :].tolist())
    assert reply["base/body/values"].equal(trial.clients[0]["model/body.base"][rows])


def test_a_row_is_the_mean_over_its_senders(world):
    trial = world.trial("fedweit")

    def reply(rows, value):
        return {
            f"base/{name}/{part}": content
            for name, width in (("body", 48), ("head", 64))
            for part, content in (
                ("rows", torch.tensor(rows)),
                ("values", torch.full((2, width), value)),
            )
        }

    trial.method.merge(trial.server, {0: reply([0, 1], 2.0), 1: reply([1, 2], 6.0)}, trial.turn())
    base = trial.method.weights({}, trial.server)["body.base"]
    assert base[:3, 0].tolist() == [2, 4, 6]
    assert base[3:].equal(trial.method.initial["body.base"][3:])


def test_the_drift_term_is_zero_at_the_anchor_and_holds_the_base_there(world):
    trial = world.trial("fedweit", (8,), rounds=2).learn(2)
    rounds = [e for e in trial.federation.log if e["exchange"] == "round" and e["task"] == 1]
    assert rounds[0]["notes"]["0"]["drift"] == 0 < rounds[1]["notes"]["0"]["drift"]

    def moved(drift):
        client = world.trial("fedweit", (24,), epochs=4, drift=drift).learn(2).clients[0]
        return (client["model/body.base"] - client["anchor/body"]).norm()

    assert moved(100) < 0.2 * moved(0)


def test_the_l1_term_empties_the_sparse_part(world):
    def size(sparsity):
        trial = world.trial("fedweit", (24,), epochs=4, sparsity=sparsity)
        trial.federation.learn(TASKS[0], trial.shards(TASKS[0]))
        return trial.clients[0]["model/body.sparse"].abs().sum()

    assert size(1) < 0.3 * size(0)
