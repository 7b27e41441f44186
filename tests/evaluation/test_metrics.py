"""Every metric against values worked by hand."""

from math import log10, nan

import numpy as np
import pytest
from pytest import approx

from fedduet.evaluation.likenesses import psnr, ssim
from fedduet.evaluation.metrics import Accuracy, accuracies, recall, similarities
from fedduet.evaluation.tallies import Retrieval, Scores
from fedduet.federation.counts import Counts
from fedduet.federation.record import Count
from fedduet.paper.measures import METRICS, Stored
from fedduet.paper.output import Output
from fedduet.pipeline.plan import Plan
from tests.fakes import finish

MATRIX = [[70], [80, 90], [50, 60, 100]]
SIZES = (100, 300, 100)


def counts(tasks):
    """Two clients, the second with nine times the images."""
    return [
        Count(step=i, task=j, client=c, correct=a * SIZES[j] * share // 100, total=SIZES[j] * share)
        for i, row in enumerate(MATRIX[:tasks])
        for j, a in enumerate(row)
        for c, share in enumerate((1, 9))
    ]


@pytest.mark.parametrize(
    ("tasks", "pooled", "unweighted", "forgetting", "stability", "plasticity"),
    [
        (1, (70, 70), (70, 70), nan, nan, 70),
        (2, (78.75, 87.5), (77.5, 85), -10, 80, 80),
        (3, (74.5, 66), (75, 70), 30, 67.5, 260 / 3),
    ],
)
def test_accuracy_metrics(tasks, pooled, unweighted, forgetting, stability, plasticity):
    own = Accuracy(counts(tasks))
    assert own.matrix == MATRIX[:tasks]
    assert tuple(accuracies(counts(tasks)).values()) == approx(pooled)
    assert tuple(accuracies(counts(tasks), pooled=False).values()) == approx(unweighted)
    expected = (forgetting, stability, plasticity, 0.25 * stability + 0.75 * plasticity)
    found = (own.forgetting, own.stability, own.plasticity, own.utility(0.25))
    assert found == approx(expected, nan_ok=True)


def tally(*pieces, clients=2):
    retrieval = Retrieval(clients)
    for client, truth, logits, image, text in pieces:
        retrieval.add(client, Scores(*map(np.array, (truth, logits, image, text, []))))
    return {name[1:]: value for name, value in retrieval.arrays("").items()}


def test_recall_is_a_mean_over_the_clients_with_images():
    unit = [[1.0]]
    kept = tally(
        (0, [0, 1], [[3.0, 1, 2], [4, 0, 5]], unit * 2, unit * 2),
        (0, [1], [[1.0, 2, 0]], unit, unit),
        (1, [2], [[0.0, 0, 1]], unit, unit),
        clients=3,
    )
    # Client 0's images rank their texts 1st, 3rd and 1st; its texts find an own image 2nd and 1st.
    assert [recall(kept["image_to_text"], k) for k in (1, 2, 3)] == approx([250 / 3, 250 / 3, 100])
    assert [recall(kept["text_to_image"], k) for k in (1, 2)] == [75, 100]


def test_a_rank_beyond_ten_is_a_miss():
    kept = tally((0, [0] + [1] * 10, [[0.0, 0]] + [[1.0, 2]] * 10, [[1.0]] * 11, [[1.0]] * 11))
    assert recall(kept["text_to_image"], 10) == 50


@pytest.mark.parametrize(
    ("tasks", "expected"), [(1, (nan, nan)), (2, (0.9, 0.3)), (3, (0.8, 3.2 / 6))]
)
def test_alignment_from_sums_equals_the_mean_over_pairs(tasks, expected):
    """One image for each task; a single image has no other pairs."""
    image, text = [[1.0, 0], [0, 1], [0.6, 0.8]], [[1.0, 0], [0.6, 0.8], [1, 0]]
    kept = tally(*((0, [i], np.eye(3)[[i]], [image[i]], [text[i]]) for i in range(tasks)))
    assert similarities(kept) == approx(expected, nan_ok=True)


def test_psnr_and_ssim():
    picture, image = (np.full((8, 8, 3), level, np.uint8) for level in (100, 110))
    assert psnr(picture, image) == approx(10 * log10(255**2 / 100))
    assert psnr(picture, picture) == approx(58.92, abs=0.01)
    c1 = (0.01 * 255) ** 2
    assert ssim(picture, image) == approx((2 * 100 * 110 + c1) / (100**2 + 110**2 + c1))


def test_traffic_and_memory_are_in_mb_and_mib(tmp_path):
    order = finish(Output(Plan({"methods": "powder"}, tmp_path), "figure3"))
    run = Stored(next(iter(order.jobs.values())).output(tmp_path))
    run.record.exchanges[:] = [{"bytes_up": 10**6, "bytes_down": 5 * 10**5}] * 2
    assert METRICS["traffic_mb"].read(run, None) == 3
    assert METRICS["memory_mib"].read(run, None) == 1024 + 6 * 64


@pytest.mark.parametrize(("table", "last"), [("table1", 66), ("table2", 70), ("table8", 70)])
def test_domains_and_datasets_weigh_equally_and_classes_pool(tmp_path, table, last):
    order = finish(Output(Plan({"methods": "zeroshot", "partitions": "iid"}, tmp_path), table))
    run = Stored(next(iter(order.jobs.values())).output(tmp_path))
    run.record.counts.array = Counts(counts(3)).array
    assert METRICS["last_acc"].read(run, None) == approx(last)
    assert METRICS["final_acc"].read(run, 1) == 60
