from functools import partial

import numpy as np
import pytest
import torch

from fedduet.check.world import TASKS, same, tiny_model
from fedduet.evaluation import evaluator as evaluation
from fedduet.evaluation.evaluator import Evaluator, deal
from fedduet.federation.method import Prediction
from fedduet.federation.settings import About
from fedduet.federation.state import within
from fedduet.paper.targets import REFERENCES
from fedduet.plugins.registry import PEFT
from tests.trial import World

LABELS = np.array([0] * 4 + [1] * 4 + [0] * 4 + [1] * 4)
OWNERS = np.array([0, 0, 0, 1, 2, 2, 2, 2] + [-1] * 8)


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        ("dealt", [[2, 1], [1, 2], [1, 1]]),
        ("matched", [[3, 0], [1, 0], [0, 4]]),
        ("full", [[4, 4]] * 3),
    ],
)
def test_who_scores_which_test_images(protocol, expected):
    shares = deal(LABELS, OWNERS, 3, protocol, seed=0)
    assert [np.bincount(LABELS[own], minlength=2).tolist() for own in shares] == expected
    assert (shares.any(axis=0) == (OWNERS < 0)).all()


@pytest.mark.parametrize(("personal", "correct"), [(True, [3, 0, 0, 3]), (False, [3, 3, 0, 0])])
def test_each_client_is_scored_with_its_own_model(world, personal, correct):
    def predictor(client, classes):  # always answers class 0 on client 0, and class 3 on client 1
        def predict(batch):
            with pytest.raises(TypeError, match="test labels"):
                _ = batch.labels
            logits = torch.eye(6)[3 * client].expand(len(batch), 6)
            return Prediction(logits, torch.ones(len(batch), 2), torch.ones(6, 2))

        return predict

    owners = np.where(world.store.is_test, -1, 0)
    evaluator = Evaluator(
        world.trial("zeroshot").images, owners, 2, "dealt", 0, About("", personal=personal)
    )
    assert evaluator.score(TASKS[1], predictor) == pytest.approx(100 / 6)
    places = [(c.step, c.task, c.client, c.total) for c in evaluator.counts]
    assert places == [(1, 0, 0, 9), (1, 0, 1, 9), (1, 1, 0, 9), (1, 1, 1, 9)]
    assert [count.correct for count in evaluator.counts] == correct


def test_scoring_in_pieces_changes_nothing(world, monkeypatch):
    trial = world.trial("fedduet").learn(3)
    trial.score(whole := trial.evaluator())
    monkeypatch.setattr(evaluation, "CHUNK", 5)
    trial.score(pieces := trial.evaluator())
    assert pieces.counts == whole.counts
    for name, array in whole.arrays.items():
        np.testing.assert_allclose(pieces.arrays[name], array, atol=1e-3, err_msg=name)
    assert whole.arrays["final/features"].shape == (54, 32)
    assert (whole.arrays["final/routing"].sum(axis=2) == 2 * 18).all()  # k experts for each image


def test_tracing_the_rounds_leaves_no_trace_in_the_run(world):
    plain, traced = world.trial("fedduet"), world.trial("fedduet")
    evaluator, federation = traced.evaluator(), traced.federation
    trace = partial(evaluator.trace, TASKS[0], partial(federation.preview, TASKS[0]))
    federation.learn(TASKS[0], traced.shards(TASKS[0]), trace)
    assert same(plain.learn().states(), traced.states())
    assert plain.federation.log == federation.log
    evaluator.score(TASKS[0], federation.predictor)
    first, last, after = (
        evaluator.arrays[f"{at}/matched_sum"] for at in ("round/0", "round/1", "task/0")
    )
    assert (first != last).all()
    assert (last == after).all()


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    return {
        s: World(tmp_path_factory.mktemp(s), tiny_model(), stream=s) for s in ("domain", "task")
    }


@pytest.mark.parametrize("method", PEFT + REFERENCES)
@pytest.mark.parametrize(("stream", "candidates"), [("domain", 9), ("task", 3)])
def test_methods_run_on_the_other_streams(worlds, method, stream, candidates):
    trial, asked = worlds[stream].trial(method, (9, 9)).learn(3), set()
    evaluator, predictor = trial.evaluator(), trial.federation.predictor
    evaluator.score(trial.tasks[2], lambda c, classes: asked.add(classes) or predictor(c, classes))
    assert {len(classes) for classes in asked} == {candidates}
    assert [sum(c.total for c in evaluator.counts if c.task == t) for t in range(3)] == [18] * 3
    if method == "fed_ridge":
        assert sum(count.correct for count in evaluator.counts) > 0.7 * 54


def test_a_domain_is_neither_trained_on_nor_scored_before_its_task(worlds):
    world = worlds["domain"]
    trial = world.trial("zeroshot", (18, 18)).learn(2)
    assert {
        part for shard in trial.shards(trial.tasks[1]) for part in world.store.parts[shard.rows]
    } == {1}
    rows, origins = trial.evaluator()._stream(trial.tasks[1])
    assert len(rows) == 36
    assert (world.store.parts[rows] == origins).all()


def test_powder_uses_the_clients_own_slot_when_the_task_is_named(worlds):
    trial = worlds["task"].trial("powder", (18, 18), top_k=1).learn(2)
    trial.server["correlation"] = torch.eye(4)
    message = trial.method.deploy(trial.server, trial.turn(1, client=1))
    assert same([within("given/0", message)], [within("slot/1", trial.server)])
    assert same([within("given/3", message)], [within("slot/3", trial.server)])
