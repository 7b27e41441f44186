import pytest
import torch

from fedduet.check.world import changed
from fedduet.federation.state import within


def test_a_layer_is_masked_base_plus_sparse_plus_knowledge(world):
    layer = world.trial("fedweit").method.layers["body"]
    with torch.no_grad():
        for parameter, value in ((layer.base, 4), (layer.mask, 0), (layer.sparse, 0.1)):
            parameter.fill_(value)
        layer.attention.copy_(torch.tensor([9.0, 3.0, 9.0]))
    layer.knowledge = torch.tensor([0.0, 10, 0]).view(3, 1, 1).expand(3, *layer.base.shape)
    assert layer.weight().unique().item() == pytest.approx(0.5 * 4 + 0.1 + 3 * 10)


def test_the_server_takes_the_plain_mean_of_the_whole_bases_alone(world):
    trial = world.trial("fedweit", (2, 30)).learn()
    small, large = (within("model", client) for client in trial.clients)
    assert set(within("shared", trial.server)) == {"body.base", "head.base"}
    mean = (small["body.base"] + large["body.base"]) / 2
    torch.testing.assert_close(trial.server["shared/body.base"], mean)
    assert {"body.sparse", "body.mask", "head.sparse", "head.bias"} <= changed(small, large)


def test_every_clients_knowledge_reaches_the_logits_and_is_constant(world):
    trial = world.trial("fedweit", softmax=False).learn()
    assert not trial.clients[0]["model/body.attention"].any()
    sparse = [client["model/head.sparse"] for client in trial.clients]
    client, before = trial.learn().clients[0], trial.logits()
    for peer in range(3):
        name = f"knowledge/head/{peer}"
        assert client[name].equal(sparse[peer])
        client[name] = sparse[peer].flip(0)
        assert not torch.allclose(trial.logits(), before, atol=1e-3)
        client[name] = sparse[peer]


def test_the_drift_term_holds_the_weights_near_those_of_past_tasks(world):
    def moved(drift):
        trial = world.trial("fedweit", (24,), epochs=4, drift=drift).learn()
        past = trial.clients[0]["past/body"]
        trial.learn()
        return (trial.method.layers["body"].own_weight().detach() - past).norm()

    assert moved(100) < 0.2 * moved(0)


def test_the_l1_term_empties_the_sparse_part(world):
    def size(sparsity):
        trial = world.trial("fedweit", (24,), epochs=4, lr=5e-3, sparsity=sparsity).learn()
        return trial.clients[0]["model/body.sparse"].abs().sum()

    assert size(1) < 0.3 * size(0)
