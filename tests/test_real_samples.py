"""mini-clip on real images, against values measured with open_clip and scikit-learn alone."""

import pytest

from fedduet.data.store import Store
from fedduet.evaluation.metrics import accuracies
from fedduet.federation.record import Record
from fedduet.plan import Plan


@pytest.fixture(scope="module")
def plan(shared, tmp_path_factory):
    config = {
        "preset": "quick",
        "backbone": f"local-dir:{shared}/models/mini-clip",
        "archives": shared / "data",
        "verify": False,
        "train_per_class": 100,
        "test_per_class": 50,
        "settings": {"fed_ridge": {"penalty": 0.1}},
    }
    return Plan(config, tmp_path_factory.mktemp("results"))


@pytest.mark.parametrize(
    ("method", "partition", "avg", "last"),
    [("zeroshot", "iid", 71.04, 59.30), ("fed_ridge", "beta0.1", 81.3, 70.9)],
)
def test_reference_values_on_cifar100(plan, method, partition, avg, last):
    record = Record.read(plan.run(method, "cifar100", partition, 5, 42).ensure(plan.results))
    assert accuracies(record.counts) == pytest.approx({"avg_acc": avg, "last_acc": last}, abs=0.2)


def test_the_tiny_imagenet_sample_is_read(plan):
    store = Store(plan.data("tinyimagenet").ensure(plan.results))
    assert store.classes[0] == "Egyptian cat"
    assert set(store.labels[store.is_test]) == set(store.labels[~store.is_test]) == set(range(200))
