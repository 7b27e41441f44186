"""FedAvg, and what FedProx, Fed-EWC and Fed-LwF add to it."""

import copy
from dataclasses import replace

import open_clip
import pytest
import torch
import torch.nn.functional as F

from fedduet.check.world import CLASSES, TASKS, changed, same
from fedduet.federation.state import restore, snapshot, within
from fedduet.methods import fedavg
from fedduet.methods._losses import distillation
from tests.trial import distance, shaken


def penalty_gradient(trial, task, weights):
    """The gradient of the method's extra term at `weights`, by parameter."""
    model, shard = trial.method.model, trial.shards(TASKS[task])[0]
    penalty = trial.method.penalty(trial.clients[0], trial.server, shard, trial.turn(task))
    restore(model, weights)
    batch = next(shard.batches(100))
    (term,) = penalty(batch, trial.backbone.image(batch.pixels)).values()
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(term, parameters), strict=True))


def test_fedavg_weighs_clients_by_their_images(world):
    trial, server = world.trial("fedavg"), {}
    replies = {
        0: {"model/w": torch.tensor(0.0), "count": torch.tensor(1)},
        1: {"model/w": torch.tensor(4.0), "count": torch.tensor(3)},
    }
    trial.method.merge(server, replies, trial.turn())
    assert server == {"model/w": 3}


def test_fedavg_starts_every_client_at_the_global_model(world, monkeypatch):
    trial, fit, starts = world.trial("fedavg"), fedavg.fit, []

    def spy(*arguments):
        starts.append(changed(snapshot(trial.method.model), within("model", trial.server)))
        return fit(*arguments)

    monkeypatch.setattr(fedavg, "fit", spy)
    trial.learn()
    assert starts == [set()] * 6


def test_fedavg_changes_both_towers(world):
    trial = world.trial("fedavg", weight_decay=0)
    before = dict(trial.server)
    moved = changed(before, trial.learn().server)
    assert "model/clip.visual.transformer.resblocks.0.mlp.c_fc.weight" in moved
    assert "model/clip.transformer.resblocks.0.mlp.c_fc.weight" in moved


def test_fedprox_adds_mu_times_the_offset(world):
    trial = world.trial("fedprox", mu=0.3)
    download = within("model", trial.server)
    theta = shaken(download)
    expected = {name: 0.3 * (theta[name] - download[name]) for name in theta}
    torch.testing.assert_close(penalty_gradient(trial, 0, theta), expected)


def test_fedprox_holds_clients_near_the_download(world):
    def drift(method, **settings):
        trial = world.trial(method, epochs=4, weight_decay=0, **settings)
        return distance(trial.train(), trial.server)

    assert drift("fedprox", mu=100) < 0.7 * drift("fedavg")


def test_fedprox_without_its_penalty_is_fedavg(world):
    plain = world.trial("fedavg").learn().states()
    assert same(world.trial("fedprox", mu=0).learn().states(), plain)
    assert not same(world.trial("fedprox").learn().states(), plain)


def test_fedprox_renews_its_anchor_every_round(world):
    log = world.trial("fedprox", (8, 8), rounds=3).learn().federation.log
    # A round is one step here, taken at the download: zero, unless the anchor is an older one.
    assert [e["notes"]["0"]["proximal"] for e in log if e["exchange"] == "round"] == [0, 0, 0]


def test_ewc_adds_lambda_f_times_the_offset(world):
    trial = world.trial("fed_ewc", strength=7).learn()
    anchor, fisher = within("model", trial.server), within("fisher", trial.clients[0])
    theta = shaken(anchor)
    expected = {name: 7 * fisher[name] * (theta[name] - anchor[name]) for name in theta}
    torch.testing.assert_close(penalty_gradient(trial, 1, theta), expected, atol=1e-10, rtol=1e-4)


def test_ewc_fisher_is_the_running_mean_of_capped_squared_gradients(world):
    trial = world.trial("fed_ewc", (2,), batch_size=1, lr=1e-5, fisher_cap=0.01)
    model, per_task = trial.method.model, []
    for task in TASKS[:2]:
        restore(model, within("model", trial.learn().server))
        squares = []
        for batch in trial.shards(task)[0].batches(1):
            loss = F.cross_entropy(model(batch.pixels, task.classes), batch.labels)
            squares.append(torch.autograd.grad(loss, model.clip.visual.proj)[0] ** 2)
        per_task.append(((squares[0] + squares[1]) / 2).clamp(max=0.01))
        fisher = trial.clients[0]["fisher/clip.visual.proj"]
        torch.testing.assert_close(fisher, sum(per_task) / len(per_task))
    assert 0 < (per_task[0] == 0.01).float().mean() < 1


@pytest.mark.parametrize("method", ["fed_ewc", "fed_lwf"])
def test_what_a_client_remembers_is_constant_within_a_task(world, method):
    trial, seen = world.trial(method, (8,), rounds=3).learn(), []
    first, ended = dict(trial.clients[0]), within("model", trial.server)
    train = trial.method.train
    trial.method.train = lambda client, *rest: seen.append(dict(client)) or train(client, *rest)
    trial.learn()
    assert same(seen, [seen[0]] * 3)
    assert not changed(within({"fed_ewc": "anchor", "fed_lwf": "teacher"}[method], seen[0]), ended)
    assert changed(first, trial.clients[0])


def test_ewc_protects_what_the_first_task_needs(world):
    ewc = world.trial("fed_ewc", (24,), epochs=3, strength=1e7).learn()
    plain = world.trial("fedavg", (24,), epochs=3).learn()
    assert not changed(ewc.server, plain.server)
    anchor, fisher = within("model", ewc.server), within("fisher", ewc.clients[0])

    def harm(trial):
        theta = within("model", trial.learn().server)
        return sum((fisher[name] * (theta[name] - anchor[name]) ** 2).sum() for name in theta)

    assert harm(ewc) < 0.3 * harm(plain)


def test_distillation_by_hand():
    student, teacher = torch.tensor([[3.0, 1.0]]).log() * 2, torch.zeros(1, 2)
    assert distillation(student, teacher) == pytest.approx(0.836988)  # −(ln ¾ + ln ¼) / 2


def test_lwf_pulls_only_a_student_that_has_left_its_teacher(world):
    trial = world.trial("fed_lwf").learn()
    trial.method.freeze_teacher(trial.clients[0], trial.server, None, trial.turn(1))
    teacher = within("model", trial.server)

    def largest(weights):
        return max(g.abs().max() for g in penalty_gradient(trial, 1, weights).values())

    assert largest(teacher) < 1e-4
    assert largest(shaken(teacher)) > 1e-2


def test_lwf_has_the_gradient_of_two_plain_open_clip_models(world):
    trial = world.trial("fed_lwf").learn()
    trial.method.freeze_teacher(trial.clients[0], trial.server, None, trial.turn(1))
    weights, student = within("model", trial.server), trial.backbone.model
    restore(trial.method.model, weights)
    teacher = copy.deepcopy(student)
    ours = penalty_gradient(trial, 1, shaken(weights))

    pixels = trial.batch(1).pixels
    texts = open_clip.tokenize([f"a bad photo of a {name}." for name in CLASSES[:3]])

    def softened(model):
        image, text = model.encode_image(pixels, True), model.encode_text(texts, True)
        return (model.logit_scale.exp() * image @ text.T / 2).softmax(dim=1)

    (-3 * (softened(teacher).detach() * softened(student).log()).sum(dim=1).mean()).backward()
    plain = {f"clip.{name}": value.grad for name, value in student.named_parameters()}
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-3)


def test_lwf_stays_closer_to_the_teacher_on_old_classes(world):
    def divergence(method):
        trial = world.trial(method, (24,), epochs=3, lr=1e-3).learn()
        rows = world.store.rows(TASKS[1].classes, test=True)
        teacher = trial.logits(rows).log_softmax(dim=1)
        student = trial.learn().logits(rows)[:, :3].log_softmax(dim=1)
        return F.kl_div(student, teacher, reduction="batchmean", log_target=True)

    assert divergence("fed_lwf") < 0.5 * divergence("fedavg")


@pytest.mark.parametrize("method", ["fedavg", "fedprox", "fed_ewc", "fed_lwf"])
def test_the_linear_head_learns_without_the_text_tower(world, method):
    trial = world.trial(method, (18, 18), head="linear", rounds=4, epochs=3, lr=3e-3).learn()
    assert trial.score() > 80
    moved = changed(world.model.state_dict(), trial.learn().backbone.model.state_dict())
    assert moved
    assert all(name.startswith("visual.") for name in moved)
    assert not any("token_embedding" in name for name in trial.uploads()[-1])


def test_a_growing_linear_head_keeps_only_its_newest_task(world):
    trial = world.trial("fedavg", (18, 18), head="linear", rounds=6, epochs=4, lr=3e-3).learn(2)
    assert set(trial.logits().argmax(dim=1).tolist()) == {3, 4, 5}


def test_the_teacher_and_the_fisher_estimate_read_the_runs_template(world):
    method, pixels = (trial := world.trial("fed_lwf")).method, trial.batch().pixels
    before = method.model(pixels, (0, 1))
    method.setup = replace(method.setup, templates=["{} in a sketch"])
    expected = method.compare(trial.backbone.image(pixels), method.template((0, 1))).logits
    assert method.model(pixels, (0, 1)).equal(expected)
    assert not expected.equal(before)


def test_with_the_peers_loss_a_linear_head_leaves_the_earlier_rows_alone(world):
    trial = world.trial("fedavg", (8,), head="linear", loss_on="new", weight_decay=0).learn()
    before = trial.server["model/weight"]
    moved = (trial.learn().server["model/weight"] != before).any(dim=1)
    assert moved.nonzero().flatten().tolist() == [3, 4, 5]


def test_the_released_fedavg_keeps_the_last_clients_weights(world):
    trial = world.trial("fedavg", (8, 4, 0), rounds=1, keeps_last=True).learn()
    assert changed(trial.server, trial.uploads(1)[-1]) == {"count"}
