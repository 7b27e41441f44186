"""Fed-Duet's stages, gradients and protocol."""

import pytest
import torch
import torch.nn.functional as F

from fedduet.check.world import TASKS, changed
from fedduet.federation.state import restore, snapshot, within
from fedduet.methods.fedduet.settings import RELEASED, Settings
from tests.trial import shaken


def kinds(names):
    known = {"shared", "local", "router", "context", "fusion"}
    return {part for name in names for part in known & set(name.split("."))}


@pytest.mark.parametrize(
    ("round_", "own"), [(0, {"shared", "local", "router"}), (1, {"context", "fusion"})]
)
def test_each_stage_changes_only_its_own_parameters(world, round_, own):
    trial = world.trial("fedduet", weight_decay=0.1)  # decay would move even a gradient-free one
    trial.train(round_=round_)
    assert kinds(changed(trial.method.initial, snapshot(trial.method.model))) == own


@pytest.mark.parametrize(
    ("settings", "stages"),
    [
        ({}, "PPPPPSSSSS"),
        ({"order": "semantic_first"}, "SSSSSPPPPP"),
        ({"order": "joint"}, "B" * 10),
        ({"switch": 0.25}, "PPSSSSSSSS"),
        ({"rounds": 1}, "P"),
        ({"pathways": "semantic"}, "S" * 10),
        ({"pathways": "parametric"}, "P" * 10),
    ],
)
def test_the_schedule_of_stages(settings, stages):
    chosen, letters = (
        Settings(**settings),
        {(True, False): "P", (False, True): "S", (True, True): "B"},
    )
    assert "".join(letters[chosen.stage(r)] for r in range(chosen.rounds)) == stages


def test_each_loss_reaches_what_it_should_and_nothing_else(world):
    trial = world.trial("fedduet")
    method, model, batch = trial.method, trial.method.model.eval(), trial.batch()
    restore(model, shaken(method.initial))
    names = method.names(TASKS[0].classes)
    image, text = model.image(batch.pixels), model.text(names)
    dispatched = model.dispatched(names, trial.server["pool"][:8])
    history = torch.rand(5, 8).softmax(dim=1)
    losses, _ = method.routing_losses(image, text, batch.labels, history)
    logits = model.logits(image.features, text.features, dispatched)
    parameters = dict(model.named_parameters())

    def reached(loss):
        gradients = torch.autograd.grad(
            loss, list(parameters.values()), retain_graph=True, materialize_grads=True
        )
        return {
            name for name, gradient in zip(parameters, gradients, strict=True) if gradient.any()
        }

    routers = {name for name in parameters if "router" in name and name.endswith("weight")}
    assert len(routers) == 5
    assert {name: reached(loss) for name, loss in losses.items()} == dict.fromkeys(
        ["load_balance", "cross_modal", "stability"], routers
    )
    without_noise = {name for name in parameters if not name.endswith("noise")}
    assert reached(F.cross_entropy(logits, batch.labels)) == without_noise
    assert not dispatched.requires_grad


def test_text_routing_differs_between_classes(world):
    method = world.trial("fedduet").method
    routing = method.model.eval().text(method.names(tuple(range(9)))).routing()
    for layer in range(2):
        assert len(routing.distribution[layer].unique(dim=0)) == 9
        assert len(routing.chosen[layer].unique(dim=0)) > 1


@pytest.mark.parametrize(
    ("share_routers", "sent"), [(True, {"shared", "router"}), (False, {"shared"})]
)
def test_only_shared_parts_travel_and_only_when_they_change(world, share_routers, sent):
    trial = world.trial("fedduet", (12,), rounds=4, share_routers=share_routers).learn()
    assert kinds(name for *_, message in trial.traffic for name in message) == sent
    ups, downs = (
        [bool(kinds(m)) for way, _, m in trial.traffic if way == w] for w in ("up", "down")
    )
    assert ups[:4] == [True, True, False, False]
    assert downs[:3] == [True, True, True]
    assert not any(downs[3:])


def test_private_state_survives_rounds_and_tasks(world):
    trial = world.trial("fedduet")
    method = trial.method
    learn, left, checked = method.learn, {}, []

    def spy(client, prompts, shard, turn):
        if turn.client in left:
            checked.append(changed(left[turn.client], snapshot(method.model)) - method.shared)
        loss = learn(client, prompts, shard, turn)
        left[turn.client] = snapshot(method.model)
        return loss

    method.learn = spy
    trial.learn(2)
    assert checked == [set()] * 9
    first, second = (within("model", client) for client in trial.clients[:2])
    assert kinds(changed(first, second)) == {"local", "context", "fusion"}


def test_shared_adapters_are_averaged_by_images(world):
    trial, name = world.trial("fedduet", (9, 27), rounds=1).learn(), "model/towers.text.shared.0.up"
    expected = 0.25 * trial.uploads(0)[0][name] + 0.75 * trial.uploads(1)[0][name]
    torch.testing.assert_close(trial.server[name], expected)


def test_the_history_is_a_moving_average_of_finished_tasks(world):
    trial = world.trial("fedduet").learn()
    assert not any("stability" in n for e in trial.federation.log for n in e["notes"].values())
    client, first = trial.clients[0], trial.clients[0]["history"]
    trial.train(task=1)
    policy = client["policy"]
    assert client["history"] is first
    trial.method.remember(client, {}, None, trial.turn(1))
    torch.testing.assert_close(client["history"], 0.9 * first + 0.1 * policy)


def test_the_pool_is_fixed_and_the_gate_dispatches_its_top_prompts(world):
    trial = world.trial("fedduet")
    before, orchestrator = dict(trial.server), trial.method.orchestrator
    assert before["pool"][:, 3].equal(trial.method.setup.anchors)
    assert before["pool"][5, :3].equal(trial.backbone.words("a photo of"))
    trial.learn(2)
    assert trial.server["pool"].equal(before["pool"])
    assert changed(within("gate", before), within("gate", trial.server)) == set(
        within("gate", before)
    )
    assert trial.server["adam/step"] == 4

    prompts = trial.method.send(trial.server, trial.turn(2, client=1))["prompts"]
    best = orchestrator.gate.eval()(trial.server["summary/1"]).topk(8).indices.sort().values
    assert prompts.equal(before["pool"][best])


def test_dispatched_prompts_reach_the_test_logits(world):
    trial = world.trial("fedduet").learn()
    message = trial.deployed()
    message["prompts"] = message["prompts"].flip(-1)
    assert not torch.allclose(trial.logits(message=message), trial.logits(), atol=1e-3)


def test_the_released_variant_is_one_global_model(world):
    trial = world.trial("fedduet", **RELEASED)
    pool = trial.learn().server["pool"]
    assert not trial.learn().server["pool"].equal(pool)
    assert not any(within("model", client) for client in trial.clients)
    assert trial.server["model/semantic.context"].shape == (16, 16)
    assert trial.logits(client=0).equal(trial.logits(client=1))
    notes = [e for e in trial.federation.log if e["round"] == 0][-1]["notes"]["0"]
    assert notes["cross_modal"] == notes["load_balance"] == notes["stability"] == 0
    assert not trial.method.model.towers["image"].local[0].up.any()


@pytest.mark.parametrize(
    ("pathways", "parts"),
    [("semantic", {"context", "fusion"}), ("parametric", {"shared", "local", "router"})],
)
def test_one_pathway_alone(world, pathways, parts):
    trial = world.trial("fedduet", pathways=pathways).learn(2)
    assert kinds(trial.method.initial) == parts
    trial.logits()
    assert kinds(changed(trial.method.initial, snapshot(trial.method.model))) == parts
