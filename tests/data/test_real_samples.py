"""mini-clip on real images, against values computed with open_clip and scikit-learn alone."""

import csv

import numpy as np
import open_clip
import pytest
import torch
from sklearn.linear_model import RidgeClassifier

from fedduet.data.source import source
from fedduet.data.store import Store
from fedduet.evaluation.metrics import accuracies
from fedduet.federation.record import Record
from fedduet.paper.output import Output
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan


@pytest.mark.parametrize(
    ("method", "partition", "train", "avg", "last"),
    [
        pytest.param("zeroshot", "iid", 1, 71.04, 59.30, marks=pytest.mark.reference),
        pytest.param("fed_ridge", "beta0.1", 100, 81.3, 70.9, marks=pytest.mark.long),
    ],
)
def test_reference_values_on_cifar100(shared, tmp_path, method, partition, train, avg, last):
    config = {
        "preset": "quick",
        "backbone": f"local-dir:{shared}/models/mini-clip",
        "archives": shared / "data",
        "verify": False,
        "train_per_class": train,
        "test_per_class": 50,
        "settings": {"fed_ridge": {"penalty": 0.1}},
    }
    run = Plan(config, tmp_path).run(method, "cifar100", partition, 5, 42)
    record = Record.read(ensure(run, tmp_path))
    assert accuracies(record.counts) == pytest.approx({"avg_acc": avg, "last_acc": last}, abs=0.2)


@pytest.mark.reference
def test_zero_shot_and_ridge_on_cifar100(shared, tmp_path):
    backbone = f"local-dir:{shared}/models/mini-clip"
    config = {"preset": "quick", "backbone": backbone, "archives": shared / "data", "verify": False}
    config |= {"train_per_class": 4, "test_per_class": 4, "settings": {"fed_ridge": {"penalty": 1}}}
    plan = Plan(config, tmp_path)
    store = Store(ensure(plan.data("cifar100"), tmp_path))

    model, _, transform = open_clip.create_model_and_transforms(backbone)
    pixels = torch.stack([transform(store.image(row)) for row in range(len(store))])
    prompts = [f"a photo of a {name.replace('_', ' ')}." for name in store.classes]
    with torch.no_grad():
        x = torch.cat([model.eval().encode_image(p, True) for p in pixels.split(50)]).numpy()
        texts = model.encode_text(open_clip.tokenize(prompts), True).numpy()
    expected = {"zeroshot": [], "fed_ridge": []}
    for end in range(20, 101, 20):
        seen = np.array(store.manifest["class_order"][:end])
        train, test = (np.isin(store.labels, seen) & (store.is_test == t) for t in (False, True))
        ridge = RidgeClassifier(1, fit_intercept=False).fit(x[train], store.labels[train])
        guesses = seen[(x[test] @ texts[seen].T).argmax(axis=1)]
        expected["zeroshot"].append(100 * np.mean(guesses == store.labels[test]))
        expected["fed_ridge"].append(100 * ridge.score(x[test], store.labels[test]))

    for method, steps in expected.items():
        record = Record.read(ensure(plan.run(method, "cifar100", "beta0.1", 5, 42), tmp_path))
        wanted = {"avg_acc": np.mean(steps), "last_acc": steps[-1]}
        assert accuracies(record.counts) == pytest.approx(wanted, abs=0.3)  # one image of 400
        assert steps[-1] > 40  # chance is 1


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
        ensure(job, tmp_path)
    order.publish()
    rows = csv.DictReader((tmp_path / "table8.csv").read_text().splitlines())
    ridge = {
        r["variant"]: float(r["value"])
        for r in rows
        if (r["method"], r["metric"]) == ("fed_ridge", "final_acc")
    }
    assert list(ridge) == [f"column={name}" for name in source("mtil").parts]
    assert min(ridge.values()) > 20  # chance is 10
