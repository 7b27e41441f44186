"""Label skew by count, schedules, recorded steps and joint training."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from scipy.stats import chisquare

from fedduet import api
from fedduet.check.world import ARCHITECTURE
from fedduet.core.errors import UserError
from fedduet.core.source_code import ROOT
from fedduet.data.partition import read_scenario
from fedduet.data.splits import split_by_count
from fedduet.data.store import Store
from fedduet.evaluation.metrics import Accuracy
from fedduet.federation.counts import Counts
from fedduet.paper.figures.partitions import class_slices, draw_partition
from fedduet.paper.measures import METRICS, Stored
from fedduet.paper.output import Output, checked_plan
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import method_names

SCHEDULES = ("own_order", "staggered", "joining")


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Six classes of six training images, and a list of them with sites and steps."""
    folder, rng, lines = tmp_path_factory.mktemp("scenarios"), np.random.default_rng(0), []
    for label, name in enumerate("abcdef"):
        colour = rng.integers(200, size=3)
        for i in range(10):
            split = "train" if i < 6 else "test"
            file = folder / "six" / split / name / f"{i}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((colour + rng.integers(55, size=(8, 8, 3))).astype(np.uint8)).save(file)
            # Classes a to d come in 2021 and e, f in 2023. Site "east" starts in 2022, with a to d.
            year = 2023.0 if label > 3 else 2021.0 + (i > 3)
            site = "east" if i > 3 else "west"
            lines.append(f"{file},{name},{split}," + (f"{site},{year}" if i < 6 else ","))
    (folder / "years.csv").write_text("\n".join(["path,label,split,client,step", *lines]))
    return folder


@pytest.fixture(scope="module")
def config(place, tiny_folder):
    settings = {
        "moafcl": {"gate_epochs": 2},
        "fedduet": {"dispatched": 2},
        "stsa": {"dimension": 32},
    }
    keys = {"datasets": str(place / "six"), "partitions": "classes1", "tasks": 3, "clients": 4}
    return keys | {"backbone": f"local-dir:{tiny_folder}", "rounds": 1, "settings": settings}


def scenario(config, place, **keys):
    plan = Plan(config | keys, place / "results")
    job = plan.run("zeroshot", "six", plan.config.partitions[0], 3, 1).partition
    ensure(job, plan.results)
    store = Store(job.data.output(plan.results))
    return read_scenario(job, store, plan.results), store


def train(method, config, place, **keys):
    return api.train(method, config=config | keys, results=place / "results")


@pytest.mark.parametrize(("classes", "clients", "count"), [(20, 10, 2), (7, 5, 3), (345, 345, 1)])
def test_each_client_holds_so_many_classes_and_every_class_is_held(classes, clients, count):
    labels = np.repeat(np.arange(classes), 12)
    owners = split_by_count(labels, clients, count, np.random.default_rng(0))
    assert [len(set(labels[owners == c])) for c in range(clients)] == [count] * clients
    for label in range(classes):
        assert np.ptp(list(Counter(owners[labels == label]).values())) <= 1


def test_all_ways_to_hold_every_class_are_equally_likely():
    pairs = list(itertools.combinations(range(4), 2))
    ways = [way for way in itertools.product(pairs, repeat=3) if len({*sum(way, ())}) == 4]
    labels, rng, drawn = np.repeat(range(4), 3), np.random.default_rng(0), Counter()
    for _ in range(1200):
        owners = split_by_count(labels, 3, 2, rng)
        drawn[tuple(tuple(np.unique(labels[owners == c])) for c in range(3))] += 1
    assert set(drawn) == set(ways)
    assert chisquare(list(drawn.values())).pvalue > 0.01


def steps_of(found, store):
    """By client and task, the steps at which it gets images of that task."""
    table = {}
    for row in np.flatnonzero(~store.is_test):
        key = int(found.owners[row]), int(store.labels[row]) // 2
        table.setdefault(key, set()).add(int(found.steps[row]))
    return table


def test_own_order_keeps_the_shards_and_gives_each_client_one_task_a_step(config, place):
    found, store = scenario(config, place, schedule="own_order")
    assert (found.owners == scenario(config, place)[0].owners).all()
    table = steps_of(found, store)
    orders = [tuple(step for task in range(3) for step in table[c, task]) for c in range(4)]
    assert all(sorted(order) == [0, 1, 2] for order in orders)
    assert len(set(orders)) > 1
    assert set(found.learned[0].classes) & set(found.learned[1].classes + found.learned[2].classes)


def test_staggered_moves_half_of_the_clients_at_each_step(config, place):
    found, store = scenario(config, place, schedule="staggered", partitions="iid")
    table = steps_of(found, store)
    assert Counter(min(steps) for steps in table.values()) == {0: 4, 1: 2, 2: 2, 3: 2, 4: 2}
    for client in range(4):
        assert [step for task in range(3) for step in sorted(table[client, task])] == [*range(5)]


def test_a_client_has_no_images_traffic_or_score_before_it_joins(config, place):
    found, store = scenario(config, place, schedule="joining")
    assert list(found.joined) == [0, 0, 1, 2]
    assert sorted(steps_of(found, store)) == [
        (c, t) for c in range(4) for t in range(c - 1, 3) if t >= 0
    ]
    for evaluation in ("dealt", "full", "matched"):
        result = train("pfedmoap", config, place, schedule="joining", evaluation=evaluation)
        assert {(e["task"], len(e["clients"])) for e in result.record.exchanges} == {
            (0, 2),
            (1, 3),
            (2, 4),
        }
        assert all(count.client < 2 + count.step for count in result.record.counts if count.total)


@pytest.mark.parametrize("method", [*method_names(), "fedduet:released"])
def test_every_method_runs_under_every_scenario(method, config, place):
    runs = [train(method, config, place, schedule=schedule) for schedule in SCHEDULES]
    runs.append(train(method, config, place, datasets=str(place / "years.csv"), partitions="sites"))
    runs.append(train(f"{method.partition(':')[0]}:joint", config, place))
    assert [len(run.steps) for run in runs] == [3, 5, 3, 3, 3]
    for run in runs:
        assert sum(c.total for c in run.record.counts if c.step == len(run.steps) - 1) == 24


def test_ridge_ends_at_the_same_model_under_all_of_them(config, place):
    def weights(method="fed_ridge", **keys):
        result = api.train(method, save=True, config=config | keys, results=place / "results")
        with np.load(result.models[0]) as saved:
            return saved["message/weights"][np.argsort(saved["message/classes"])]

    others = [weights(schedule=schedule) for schedule in SCHEDULES]
    others += [weights(), weights("fed_ridge:joint")]
    others.append(weights(datasets=str(place / "years.csv"), partitions="sites"))
    pooled = weights(partitions="iid")
    for other in others:
        assert other == pytest.approx(pooled, rel=1e-4, abs=1e-4)


def test_recorded_steps_say_who_gets_what_when(config, place):
    keys = {"datasets": str(place / "years.csv"), "partitions": "sites"}
    result = train("zeroshot", config, place, **keys)
    assert result.record.data["classes_seen"] == [4, 4, 6]
    by_step = Stored(result.path).array("schedule")
    assert by_step.sum(axis=2).tolist() == [[0, 16], [8, 0], [4, 8]]  # east, west
    assert [entry["clients"] for entry in result.record.exchanges] == [[1], [0, 1], [0, 1]]
    east = class_slices(by_step).reshape(2, 3, -1)[0]
    assert [set(step[np.isfinite(step)]) for step in east] == [set(), {0, 1, 2, 3}, {4, 5}]
    assert draw_partition({42: Stored(result.path)}).axes[0].get_xlabel() == "Step"
    assert np.isnan(result.matrix[:, 1]).all()
    assert train("zeroshot:joint", config, place, **keys).steps == result.steps


@pytest.mark.parametrize("dataset", ["digit_domains", "digit_tasks", None])
def test_joint_training_has_one_client_and_one_task_and_is_scored_at_every_step(
    config, place, dataset
):
    keys = {"partitions": "iid"}
    if dataset:
        keys |= {"datasets": dataset, "train_per_class": 1, "test_per_class": 1}
    joint, usual = (train(row, config, place, **keys) for row in ("zeroshot:joint", "zeroshot"))
    assert np.array_equal(joint.matrix, usual.matrix, equal_nan=True)
    assert [(entry["task"], entry["clients"]) for entry in joint.record.exchanges] == [(0, [0])]


def test_the_metrics_of_a_step_without_new_classes_by_hand():
    # Step 0 brings ten test images, step 1 none, and step 2 thirty.
    counts = [
        (0, 0, 8, 10),
        (1, 0, 9, 10),
        (1, 1, 0, 0),
        (2, 0, 5, 10),
        (2, 1, 0, 0),
        (2, 2, 27, 30),
    ]
    accuracy = Accuracy(Counts(np.array([(i, j, 0, *rest) for i, j, *rest in counts])))
    assert accuracy.steps == [80, 90, 80]
    assert (accuracy.forgetting, accuracy.backward_transfer) == (40, -30)
    assert (accuracy.stability, accuracy.plasticity) == (70, 85)
    assert math.isnan(Accuracy(Counts(np.array([(0, 0, 0, 1, 2)]))).backward_transfer)


def test_the_worst_client_and_what_a_memory_costs(config, place):
    keys = {"own_methods": ROOT / "examples" / "replay.py", "evaluation": "matched"}
    keys["settings"] = {"replay": {"exemplars": 1}}
    result = train("replay", config, place, **keys)
    stored = Stored(result.path)
    width = ARCHITECTURE["embed_dim"]
    assert METRICS["stored_mb"].read(stored, None) == 3 * width * 4 / 1e6  # one class of each task
    assert METRICS["worst_client"].read(stored, None) == min(result.clients[-1]) < result.last_acc
    notes = [entry["notes"]["0"] for entry in result.record.exchanges if entry["notes"]]
    assert ["replayed" in noted for noted in notes] == [False, True, True]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"partitions": "classes3"}, "a task has only 2"),
        ({"partitions": "classes0"}, "is no partition"),
        ({"tasks": 1}, "4 clients cannot hold all 6"),
        ({"schedule": "joining", "clients": 2}, "1 clients cannot hold all 2"),
        ({"schedule": "staggered", "clients": 1}, "at least two tasks and two clients"),
        ({"schedule": "sometimes"}, "schedule is 'sometimes'"),
        ({"methods": "fedavg:joint", "stop_after_task": 1}, "cannot stop early"),
        (
            {"experiments": {"x": {"methods": "fedavg", "metrics": "worst_client"}}},
            "evaluation: full",
        ),
        ({"experiments": {"x": {"methods": "fedavg", "columns": "schedule"}}}, "columns: "),
        (
            {"experiments": {"x": {"methods": "fedavg", "sweep": {"schedule": "now"}}}},
            "schedule is",
        ),
        ({"experiments": {"x": {"methods": "fedavg", "plot": "trafic_mb"}}}, "traffic_mb"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_planned(config, tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        Output(checked_plan(config | keys, tmp_path), "table1")


@pytest.mark.parametrize(
    ("old", "new", "keys", "message"),
    [
        ("2023.0", "soon", {}, "line 42: the step is 'soon'"),
        ("2023.0", "2.023", {}, "the step is '2.023'. Write a whole number"),
        ("2023.0", "", {}, "line 42: the step is empty"),
        ("", "", {"schedule": "own_order"}, "has a column of steps"),
    ],
)
def test_bad_steps_are_refused(config, place, tmp_path, old, new, keys, message):
    (tmp_path / "list.csv").write_text((place / "years.csv").read_text().replace(old, new))
    keys = keys | {"datasets": str(tmp_path / "list.csv"), "partitions": "sites"}
    with pytest.raises(UserError, match=message):
        Output(Plan(config | keys, tmp_path), "table1")


def test_a_schedule_is_not_for_domains_and_not_comparable_with_the_paper(tmp_path):
    plan = Plan({"preset": "paper", "schedule": "own_order", "methods": "fedclip"}, tmp_path)
    assert not Output(plan, "table1").sections[0].comparable
    with pytest.raises(UserError, match="domainnet is domain-incremental"):
        Output(plan, "table2")


def test_tasks_and_images_are_axes_of_a_sweep(tmp_path):
    sweep = {"tasks": [2, 4], "train_per_class": [1, 3]}
    plan = Plan(
        {"experiments": {"x": {"methods": "zeroshot", "sweep": sweep, "partitions": "iid"}}},
        tmp_path,
    )
    runs = Output(plan, "x").jobs.values()
    assert [(r.partition.tasks, r.data.train_per_class) for r in runs] == [
        (2, 1),
        (2, 3),
        (4, 1),
        (4, 3),
    ]
