import numpy as np
import pytest
import torch

from fedduet.evaluation.evaluator import Evaluator, Scores, deal, retrieval
from fedduet.evaluation.metrics import accuracies
from fedduet.federation.method import Prediction
from fedduet.federation.record import Count
from tests.world import TASKS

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
    def predictor(client):  # always answers class 0 on client 0, and class 3 on client 1
        def predict(batch):
            with pytest.raises(TypeError, match="test labels"):
                _ = batch.labels
            logits = torch.eye(6)[3 * client].expand(len(batch), 6)
            return Prediction(logits, torch.ones(len(batch), 2), torch.ones(6, 2))

        return predict

    owners = np.where(world.store.is_test, -1, 0)
    evaluator = Evaluator(world.trial("zeroshot").images, owners, 2, "dealt", seed=0)
    assert evaluator.score(TASKS[1], predictor, personal) == pytest.approx(100 / 6)
    places = [(c.step, c.task, c.client, c.total) for c in evaluator.counts]
    assert places == [(1, 0, 0, 9), (1, 0, 1, 9), (1, 1, 0, 9), (1, 1, 1, 9)]
    assert [count.correct for count in evaluator.counts] == correct


def test_avg_and_last_pool_the_images_of_each_step():
    rows = [(0, 0, 0, 9, 10), (0, 0, 1, 21, 30), (1, 0, 0, 10, 40), (1, 1, 0, 10, 10)]
    counts = [Count(**dict(zip(Count.model_fields, row, strict=True))) for row in rows]
    assert accuracies(counts) == {"avg_acc": (75 + 40) / 2, "last_acc": 40}


def test_retrieval_ranks_count_the_better_candidates():
    logits, unit = np.array([[3.0, 1, 2], [4, 0, 5], [1, 2, 0]]), np.eye(3)
    kept = retrieval(Scores(logits, unit, unit), truth=np.array([0, 1, 1]))
    assert kept["image_to_text_ranks"].tolist() == [0, 2, 0]
    assert kept["text_to_image_ranks"].tolist() == [1, 0]
    assert kept["matched_sum"] == 3
