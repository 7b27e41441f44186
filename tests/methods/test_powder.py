import math

import pytest
import torch

from fedduet.check.world import changed
from fedduet.federation.state import within
from fedduet.methods.powder.correlation import class_correlation, similarity, slot_correlation
from fedduet.methods.powder.method import dual_distillation


def signatures(*rows):
    """One block, and a class per row."""
    return torch.tensor(rows, dtype=torch.float32)[:, None]


def test_each_slot_is_its_owners_upload_and_finished_slots_stay(world):
    trial = world.trial("powder").learn()
    finished = within("slot", trial.server)
    trial.learn()
    for client in range(3):
        upload = [u for u in trial.uploads(client) if "prompt" in u][-1]
        assert not changed(within(f"slot/{3 + client}", trial.server), upload)
    assert not changed(finished, {name: trial.server[f"slot/{name}"] for name in finished})


def test_equal_signatures_correlate_and_orthogonal_ones_do_not():
    slots = [signatures([1, 0]), signatures([2, 0, 7]), signatures([0, 1]), signatures([-1, 0])]
    expected = [[0.5, 0.5, 0, 0], [0.5, 0.5, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    torch.testing.assert_close(slot_correlation(slots, 30), torch.tensor(expected))
    assert similarity(signatures([1, 0]), signatures([1, 1]), 4) == pytest.approx(0.25)


def test_class_correlation_ignores_the_slots_other_classes():
    slots = [signatures([1, 0], [1, 0], [0, 1]), signatures([1, 0])]
    expected = torch.tensor([[0.5, 0.5, 0], [0.5, 0.5, 0], [1, 0, 0]])
    torch.testing.assert_close(class_correlation(slots, 0, 30, 3), expected)


def test_the_server_correlates_the_slots_and_refreshes_signatures(world):
    trial = world.trial("powder", lr=0.05).learn(2)
    correlation = trial.server["correlation"]
    torch.testing.assert_close(correlation.sum(dim=1), torch.ones(6))
    assert correlation[0, 1] > 0.01  # IID clients are alike
    opening, closing = [u["signature"] for u in trial.uploads(0) if "signature" in u][:2]
    assert not torch.allclose(opening, closing)
    assert trial.server["signature/0"].equal(closing)


def test_mixing_follows_the_correlation(world):
    trial = world.trial("powder", (12, 12), top_k=1).learn()
    server, own = trial.server, within("slot/0", trial.server)

    def mixture():
        return {n: v for n, v in trial.method.send(server, trial.turn()).items() if n in own}

    server["correlation"] = torch.eye(2)
    assert changed(mixture(), own) == {"weight", "bias"}  # a head is not mixed, and stays at home
    server["correlation"] = torch.tensor([[0.75, 0.25], [0.25, 0.75]])
    torch.testing.assert_close(mixture()["key"], 0.75 * own["key"] + 0.25 * server["slot/1/key"])


def test_a_related_slot_shapes_training_and_is_not_trained(world):
    def upload(shift):
        trial = world.trial("powder", (12, 12), top_k=1).learn()
        trial.server["slot/1/prompt"] = trial.server["slot/1/prompt"].roll(shift, -1)
        before = dict(trial.server)
        trial.method.merge(trial.server, {0: (reply := trial.train())}, trial.turn())
        assert changed(before, trial.server) == {f"slot/0/{part}" for part in reply}
        return reply

    assert changed(upload(0), upload(1))


def test_distillation_by_hand_and_without_the_true_class():
    labels, closeness = torch.tensor([1, 0]), torch.tensor([1.0, 1 - math.log(3)])
    teacher = torch.zeros(2, 3)
    student = torch.tensor([[3 * math.log(3), 50, 0], [-50, 0, 0]])
    divergence = 0.5 * math.log(0.5 / 0.75) + 0.5 * math.log(0.5 / 0.25)
    loss = dual_distillation(student, teacher, labels, closeness, 3)
    assert loss == pytest.approx(9 * 0.25 * divergence, rel=1e-5)


def test_distillation_is_zero_at_a_rounds_start_and_off_in_the_first(world):
    def terms(size):
        log = world.trial("powder", (size,), lr=0.05).learn().federation.log
        return [e["notes"]["0"].get("distillation") for e in log if e["exchange"] == "round"]

    assert terms(8) == [None, pytest.approx(0, abs=1e-6)]  # one step a round
    assert terms(24)[1] > 1e-5


def test_the_own_slot_learns_through_every_mixture_that_holds_it(world):
    trial = world.trial("powder", (12, 12)).learn()
    trial.server["correlation"] = torch.tensor([[0.75, 0.25], [0.4, 0.6]])
    message, own = dict(trial.method.send(trial.server, trial.turn())), dict(trial.clients[0])
    assert message["shares"].tolist() == pytest.approx([0.75, 0.4])
    assert changed(trial.train(message=message | {"shares": torch.tensor([0, 0.4])}), own)


def test_related_classes_change_the_weights_of_distillation(world):
    def upload(related):
        trial = world.trial("powder", (24,), lr=0.05).learn()
        trial.server["related/0"] = torch.tensor(related)
        return trial.train(round_=1)

    assert changed(upload([[1.0], [1.0], [1.0]]), upload([[1.0], [0.4], [0.4]]))


def test_without_a_task_id_a_row_is_the_mean_over_the_slots_that_have_it(world):
    trial = world.trial("powder", (12, 12)).learn()
    trial.sizes = (0, 12)
    server, rows = trial.learn().server, trial.deployed()["head/weight"]
    torch.testing.assert_close(rows[:3], (server["slot/0/weight"] + server["slot/1/weight"]) / 2)
    assert rows[3:6].equal(server["slot/2/weight"])
    assert not rows[6:].any()
