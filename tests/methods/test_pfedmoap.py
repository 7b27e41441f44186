import torch
import torch.nn.functional as F

from fedduet.check.world import TASKS, changed
from fedduet.federation.state import within


def test_gates_stay_private_and_part_from_the_second_round(world):
    first = world.trial("pfedmoap", rounds=1).learn()
    assert not changed(within("gate", first.clients[0]), first.method.initial)
    trial = world.trial("pfedmoap").learn()
    assert changed(within("gate", trial.clients[0]), within("gate", trial.clients[1]))
    assert all(set(upload) == {"global/context", "count"} for upload in trial.uploads())


def test_experts_change_the_logits_and_get_no_gradient(world):
    trial = world.trial("pfedmoap").learn()
    client, before = trial.clients[0], trial.logits()
    client["expert/1"] = -client["expert/1"]
    assert not torch.allclose(trial.logits(), before, atol=1e-3)

    context, expert = (client[name].clone().requires_grad_() for name in ("context", "expert/1"))
    predict = trial.method.classifier(context, {"1": expert}, TASKS[0].classes)
    predict(trial.batch()).logits.sum().backward()
    assert context.grad.any()
    assert expert.grad is None


def test_without_experts_it_is_promptfl(world):
    trial = world.trial("pfedmoap", rounds=1).learn()
    image = torch.from_numpy(world.features["image"][trial.test_rows()])
    text = trial.backbone.text(trial.clients[0]["context"], trial.method.names(TASKS[0].seen))
    torch.testing.assert_close(trial.logits(), trial.backbone.logits(image, text))


def test_the_logit_is_the_gates_plus_half_the_local_one(world):
    trial = world.trial("pfedmoap")
    method, batch, context = trial.method, trial.batch(), trial.server["global/context"]
    for layer in (method.gate.value, method.gate.output):
        torch.nn.init.eye_(layer.weight)
        torch.nn.init.zeros_(layer.bias)
    # The expert equals the own prompt, so any attention returns that prompt's feature.
    logits, image, text, _ = method.classifier(context, {"1": context}, TASKS[0].classes)(batch)
    assert image.equal(F.normalize(batch.frozen("image"), dim=-1))
    expected = image[:, ::4] @ text[:, ::4].T + 0.5 * image @ text.T
    torch.testing.assert_close(logits, trial.backbone.scale * expected)


def test_experts_are_the_nearest_others_in_any_order(world):
    trial = world.trial("pfedmoap", (9, 9, 9, 9), experts=2).learn()
    client, before = trial.clients[0], trial.logits()
    a, b = (name for name in client if name.startswith("expert/"))
    client[a], client[b] = client[b], client[a]
    torch.testing.assert_close(trial.logits(), before)

    trial.server |= {
        f"pool/{c}": torch.full((16, 16), x) for c, x in enumerate([0.0, 9.0, 1.0, 2.0])
    }
    chosen = [
        set(within("expert", trial.method.send(trial.server, trial.turn(client=c))))
        for c in range(4)
    ]
    assert chosen == [{"2", "3"}, {"2", "3"}, {"0", "3"}, {"0", "2"}]


def test_the_global_prompt_is_weighted_by_images(world):
    trial = world.trial("pfedmoap", (9, 27), rounds=1).learn()
    expected = 0.25 * trial.server["pool/0"] + 0.75 * trial.server["pool/1"]
    torch.testing.assert_close(trial.server["global/context"], expected)


def test_the_gate_persists_while_the_prompt_restarts_from_the_global_one(world):
    trial = world.trial("pfedmoap").learn()
    client, gate = trial.clients[0], within("gate", trial.clients[0])
    trial.method.settings = trial.settings.model_copy(update={"lr": 0, "gate_lr": 0})
    assert trial.train(task=1)["global/context"].equal(trial.server["global/context"])
    assert not changed(within("gate", client), gate)
