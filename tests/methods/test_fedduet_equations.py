"""The paper's equations against cases worked by hand."""

from math import e, log

import pytest
import torch
from pytest import approx
from torch import tensor

from fedduet.check.world import TASKS
from fedduet.methods._attention import ExpertAttention
from fedduet.methods.fedduet.adapters import Router, Routing, TowerExperts
from fedduet.methods.fedduet.losses import cross_modal, gate_loss, load_balance, stability
from fedduet.methods.fedduet.orchestrator import summarise
from fedduet.methods.fedduet.settings import Settings


def test_eq1_weighs_each_clients_error_by_its_inverse_loss():
    logits = tensor([[log(3), 0.0], [0.0, log(3)]])
    first, second = -(log(3 / 4) + log(1 / 2)) / 2, -(log(1 / 2) + log(1 / 4)) / 2
    loss = gate_loss(logits, tensor([[0], [0]]), tensor([1.0, 3.0]))
    assert loss == approx(1.5 * first + 0.5 * second, rel=1e-5)


@pytest.fixture
def model(world):
    """Two-dimensional features, one head, and a logit scale of 10."""
    model = world.trial("fedduet", local_weight=0.25).method.model
    model.semantic.fusion = ExpertAttention(2, 1, log(3), identity=True)
    model.backbone.model.logit_scale.fill_(log(10))
    return model.requires_grad_(False)


def test_eq17_the_local_logit_is_the_scaled_cosine(model):
    logits = model.logits(tensor([[1.0, 0.0]]), tensor([[0.6, 0.8], [-1.0, 0.0]]), None)
    assert logits[0].tolist() == approx([6, -10])


def test_eq18_the_image_attends_over_the_dispatched_features(model):
    dispatched = tensor([[[1.0, 0.0]], [[0.0, 1.0]]])  # scores ln 3 and 0
    assert model.semantic.fusion(tensor([[1.0, 0.0]]), dispatched)[0, 0].tolist() == approx(
        [0.75, 0.25]
    )


def test_eq2_and_eq19_mix_the_local_and_shared_logits(model):
    dispatched = tensor([[[1.0, 0.0]], [[0.0, 1.0]]])
    logits = model.logits(tensor([[1.0, 0.0]]), tensor([[0.6, 0.8]]), dispatched)
    assert logits.item() == approx(0.25 * 6 + 0.75 * 10 * 3 / 10**0.5)


def test_eq3_sums_the_four_weighted_losses(world):
    weights = {"balance_weight": 2, "cross_modal_weight": 3, "stability_weight": 5}
    trial = world.trial("fedduet", (8,), rounds=1, adapter_dropout=0, experts=2, **weights)
    initial = trial.method.initial
    for name in initial:
        if "router" in name:  # every routing distribution becomes (½, ½)
            initial[name] = torch.zeros_like(initial[name])
    trial.clients[0]["history"] = tensor([[0.25, 0.75]] * 5)
    batch, turn = trial.batch(), trial.turn()
    zero_shot = trial.backbone.logits(
        batch.frozen("image"), trial.method.template(TASKS[0].classes)
    )
    trial.method.load({}, {})
    loss = trial.method.learn(trial.clients[0], None, trial.shards(TASKS[0])[0], turn)
    expected = {
        "cross_entropy": torch.nn.functional.cross_entropy(zero_shot, batch.labels).item(),
        "load_balance": 2 * 1,
        "cross_modal": 3 * log(8),
        "stability": 5 * (0.5 * log(2) + 0.5 * log(2 / 3)),
    }
    assert turn.notes == approx(expected, rel=1e-4)
    assert loss == approx(sum(expected.values()), rel=1e-4)


def test_eq4_is_symmetric_and_counts_equal_labels_as_positives():
    image, text = tensor([[[1.0, 0], [1, 0], [0, 1]]]), tensor([[[1.0, 0], [0, 1]]])
    pair, single = log(2 * e**2 + 1) - 2, log(e**2 + 2) - 2
    assert cross_modal(image, text, tensor([0, 0, 1]), 0.5) == approx((2 * pair + single) / 3)

    both_alike = tensor([[[1.0, 0], [1, 0]]])
    image_to_text, text_to_image = log(e + 1) - 0.5, log(2)
    assert cross_modal(both_alike, text, tensor([0, 1]), 1) == approx(
        (image_to_text + text_to_image) / 2
    )


def test_eq4_pairs_unequal_towers_by_relative_depth():
    straight, crossed = torch.eye(2), torch.eye(2).flip(0)
    image, text = (
        torch.stack([straight, straight, crossed, crossed]),
        torch.stack([straight, crossed]),
    )
    assert cross_modal(image, text, tensor([0, 1]), 1) == approx(log(e + 1) - 1)


def test_eq5_is_the_divergence_from_the_current_policy_to_the_history():
    current, history = tensor([[0.5, 0.5], [0.1, 0.9]]), tensor([[0.25, 0.75], [0.1, 0.9]])
    assert stability(current, history) == approx((0.5 * log(2) + 0.5 * log(2 / 3)) / 2)


def test_eq16_is_one_when_balanced_and_grows_with_imbalance():
    distribution = tensor([[[0.8, 0.2], [0.6, 0.4]], [[0.8, 0.2], [0.2, 0.8]]])
    chosen = tensor([[[1.0, 0], [1, 0]], [[1, 0], [0, 1]]])
    assert load_balance(Routing(distribution, chosen)).tolist() == approx([2 * 0.7, 1])


def test_eq20_adds_laplace_noise_to_the_mean_feature():
    assert summarise(tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]]), 0).tolist() == approx(
        [2 / 3, 1 / 3]
    )
    torch.manual_seed(0)
    noise = summarise(torch.ones(2, 100_000), 3) - 1
    assert noise.abs().mean() == approx(3, rel=0.02)
    assert noise.std() == approx(3 * 2**0.5, rel=0.02)  # a Gaussian's would be 3.76


@torch.no_grad()
def test_the_router_keeps_the_top_k_and_is_noisy_in_training_alone():
    router = Router(2, 3, 2).eval()
    router.weight.copy_(tensor([[log(3), 0], [0, 0], [-log(2), 0]]))
    token = tensor([[7.0, -3.0]])  # normalised to (1, −1)
    gates, routing = router(token)
    assert gates[0].tolist() == approx([0.75, 0.25, 0])
    assert routing.distribution[0].tolist() == approx([3 / 4.5, 1 / 4.5, 0.5 / 4.5])
    noisy, same_routing = router.train()(token)
    assert not noisy.equal(gates)
    assert same_routing.distribution.equal(routing.distribution)


@torch.no_grad()
def test_a_block_gains_the_shared_adapter_and_its_gated_local_ones():
    experts = TowerExperts(6, 1, 2, Settings(experts=3)).eval()
    for parameter in experts.parameters():
        parameter.normal_()
    h, local, shared = torch.randn(4, 5, 6), experts.local[0], experts.shared[0]
    gates, _ = experts.router[0](h[:, 0])
    expected = shared.down(h).relu() @ shared.up.T + shared.up_bias
    for i in range(3):
        own = slice(2 * i, 2 * i + 2)
        expert = local.down(h)[..., own].relu() @ local.up[:, own].T + local.up_bias[i]
        expected += gates[:, i, None, None] * expert
    torch.testing.assert_close(experts([], 0, h, h[:, 0]), 0.3 * expected)
