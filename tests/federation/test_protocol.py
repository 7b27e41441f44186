"""The keys that vary the protocol: template, class_order, initial_classes and sample."""

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F

from fedduet import api
from fedduet.backbone.clip import Backbone
from fedduet.check.world import CLASSES, tiny_model
from fedduet.core.errors import UserError
from fedduet.data.partition import stream_of
from fedduet.data.store import Store
from fedduet.federation.method import Method, Setup
from fedduet.paper.output import Output
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from tests import fakes

BACKWARDS = list(range(99, -1, -1))


def tasks(results, count=5, **keys):
    run = Plan(keys, results).run("zeroshot", "digits", "iid", count, 0)
    return [t.classes for t in stream_of(run.partition, Store(ensure(run.data, results)))]


def test_templates_are_averaged_as_open_clip_does_it():
    model, templates = tiny_model(), ("a bad photo of a {}.", "{}, a kind of thing", "itap of {}")
    setup = Setup(Backbone(model, torch.device("cpu")), CLASSES, 1, 1, templates=templates)
    ours = Method(None, setup).template(tuple(range(9)), "its own words")
    theirs = open_clip.build_zero_shot_classifier(model, open_clip.tokenize, CLASSES, templates)
    torch.testing.assert_close(F.normalize(ours, dim=-1), theirs.T)


def test_a_template_reaches_the_methods_that_read_one_and_their_saved_models(tmp_path, tiny_folder):
    config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 1, "test_per_class": 1}
    image = tmp_path / "image.png"
    Store(ensure(Plan(config, tmp_path).data("digits"), tmp_path)).image(0).save(image)
    guesses = []
    for template in (None, "a photo of a {}.", "the number {}"):
        keys = config | {"template": template}
        result = api.train("zeroshot", config=keys, results=tmp_path, save=True)
        guesses.append(api.load_model(result.models[0]).predict([image])[0].probability)
    assert guesses[0] == pytest.approx(guesses[1], rel=1e-4) != guesses[2]
    ridge = [Plan(own, tmp_path).run("fed_ridge", "digits", "iid", 5, 0) for own in (config, keys)]
    assert ridge[0].key == ridge[1].key


def test_a_seed_gives_the_order_of_icarl(tmp_path):
    for seed in (1993, "1993"):
        assert tasks(tmp_path, class_order=seed)[0][:6] == (68, 56, 78, 8, 23, 84)


@pytest.mark.parametrize(
    "text",
    [
        str(BACKWARDS),
        f"class_order: {BACKWARDS}\n",
        "\ufeff" + "".join(f"{n}\r\n" for n in BACKWARDS) + "\r\n",
        ";".join(f'"{n}"' for n in BACKWARDS),
        "".join(f"- {n}\n" for n in BACKWARDS),
    ],
    ids=["json", "yaml", "windows", "spreadsheet", "yaml list"],
)
def test_a_file_gives_the_order_of_its_list(tmp_path, text):
    (path := tmp_path / "order.txt").write_bytes(text.encode())
    assert Plan({"class_order": str(path)}, tmp_path).config.class_order == tuple(BACKWARDS)


def test_a_larger_first_task(tmp_path):
    found = tasks(tmp_path, 6, initial_classes=50, class_order=list(map(str, BACKWARDS)))
    assert list(map(len, found)) == [50, 10, 10, 10, 10, 10]
    assert [label for task in found for label in task] == BACKWARDS


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"template": "a photo"}, "should have {} once"),
        ({"class_order": [1, 2]}, "from 0 to 99 once. It has 2 entries, and lacks 0"),
        ({"class_order": [0, *range(99)]}, "lacks 99"),
        ({"class_order": ["cat"]}, "'cat' is not a number"),
        ({"class_order": "nowhere.txt"}, "no seed, list or readable"),
        ({"class_order": -1}, "a seed lies between"),
        ({"class_order": True}, "'True' is not a number"),
        ({"initial_classes": 97}, "97 of 100 classes in the first task do not make 5 tasks"),
    ],
)
def test_a_wrong_value_is_refused_before_any_job(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        Output(Plan(keys, tmp_path), "table1")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"template": "a {}"}, 'Template: "a {}"; not read by Federated ridge.'),
        ({"class_order": 0}, "Class order: seed 0."),
        ({"initial_classes": 50}, "The first task has 50 classes."),
    ],
)
def test_another_protocol_is_not_comparable_and_the_caption_says_why(tmp_path, keys, said):
    config = {"preset": "paper", "methods": "zeroshot,fed_ridge", "datasets": "cifar100"}
    output = fakes.finish(Output(Plan(config | keys | {"seeds": 0}, tmp_path), "table1"))
    assert not output.sections[0].comparable
    assert said in fakes.caption(output)


def test_a_random_sample_is_spread_and_grows_with_its_cap(tmp_path):
    def kept(cap):
        data = Plan({"sample": "random", "train_per_class": cap}, tmp_path).data("digits")
        store = Store(ensure(data, tmp_path))
        assert set(np.bincount(store.labels[~store.is_test])) == {cap}
        return set(store.names[~store.is_test])

    assert (few := kept(10)) < kept(20)
    assert np.mean([int(name[-7:-4]) for name in few]) == pytest.approx(49.5, abs=3)
    assert Plan({"preset": "quick"}, tmp_path).data("cifar100").sample == "random"


@pytest.mark.parametrize("method", ["fedduet", "fedduet:released", "powder", "fed_ridge"])
def test_a_run_that_stops_early_is_the_start_of_the_whole_one(method, tmp_path, tiny_folder):
    config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 1, "test_per_class": 1}

    def run(**stop):
        return api.train(method, tasks=2, config=config | {"clients": 2} | stop, results=tmp_path)

    def rounds(result):
        return [entry for entry in result.record.exchanges if entry["exchange"] == "round"]

    whole, task, round_ = run(), run(stop_after_task=1), run(stop_after_round=1)
    assert task.path != whole.path == run(stop_after_task=2, stop_after_round=2).path
    assert task.steps == whole.steps[:1]
    assert rounds(task) == [entry for entry in rounds(whole) if entry["task"] == 0]
    assert rounds(round_) == rounds(whole)[:1]


def test_tables_19_and_20_train_the_first_task_alone_and_stay_comparable(tmp_path):
    plan = Plan({"preset": "paper", "stop_after_round": 1}, tmp_path)
    short, cut = (Output(plan, name).sections[0] for name in ("table19", "table1"))
    assert (short.comparable, cut.comparable) == (True, False)
    assert {spec.labels["step"] for spec in short.parts[0][1]} == {"1"}
    plan = Plan({"preset": "paper"}, tmp_path)
    assert {run.steps for run in Output(plan, "table20").jobs.values()} == {1}
    assert list(Output(plan, "table19").jobs) == list(Output(plan, "table20").jobs)
