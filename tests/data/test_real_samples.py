"""mini-clip on real images, against values measured with open_clip and scikit-learn alone."""

import csv

import pytest

from fedduet.data.source import source
from fedduet.evaluation.metrics import accuracies
from fedduet.paper.output import Output
from fedduet.pipeline.plan import Plan
from fedduet.runs.record import Record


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


@pytest.mark.reference
@pytest.mark.parametrize(
    ("method", "partition", "avg", "last"),
    [("zeroshot", "iid", 71.04, 59.30), ("fed_ridge", "beta0.1", 81.3, 70.9)],
)
def test_reference_values_on_cifar100(plan, method, partition, avg, last):
    record = Record.read(plan.run(method, "cifar100", partition, 5, 42).ensure(plan.results))
    assert accuracies(record.counts) == pytest.approx({"avg_acc": avg, "last_acc": last}, abs=0.2)


@pytest.mark.reference
def test_table8_on_the_five_samples(shared, tmp_path):
    config = {
        "preset": "quick",
        "backbone": f"local-dir:{shared}/models/mini-clip",
        "verify": False,
    }
    config |= {"archives": shared / "data", "methods": ["fedclip", "fed_ridge"]}
    order = Output(Plan(config, tmp_path), "table8")
    for job in order.jobs.values():
        job.ensure(tmp_path)
    order.publish()
    rows = csv.DictReader((tmp_path / "table8.csv").read_text().splitlines())
    ridge = {
        r["variant"]: float(r["value"])
        for r in rows
        if (r["method"], r["metric"]) == ("fed_ridge", "final_acc")
    }
    assert list(ridge) == [f"column={name}" for name in source("mtil").parts]
    assert min(ridge.values()) > 20  # chance is 10
