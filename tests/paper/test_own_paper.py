"""From tuning to the table in a user's own paper."""

import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
import yaml
from scipy.stats import ttest_rel

from fedduet import api
from fedduet.check import stand_ins
from fedduet.cli import main
from fedduet.core.errors import UserError
from fedduet.data.store import Store
from fedduet.evaluation.metrics import accuracy_by
from fedduet.paper.output import Output, checked_plan
from fedduet.paper.significance import holm, paired_p
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from fedduet.runs import tracking
from tests import fakes

TWO_PHASES = """
from fedduet.federation.method import Exchange
from fedduet.methods import fedclip
from .parts import ABOUT, LATER

class Settings(fedclip.Settings):
    explode: bool = False

class Twice(fedclip.METHOD):
    def phases(self):
        def work(client, message, shard, turn):
            turn.notes["later"] = LATER
            if self.settings.explode:
                self.template = lambda *words: fedclip.METHOD.template(self, *words) * 1e38 * 1e38
            return {}
        return [*super().phases(), Exchange("second", work)]

METHOD = Twice
"""
PARTS = """
from fedduet.federation.settings import About
ABOUT, LATER = About("Twice", features=True, search={"explode": [False, True]}), 7
"""


@pytest.fixture
def small(tiny_folder):
    sizes = {"train_per_class": 4, "test_per_class": 1, "rounds": 2, "clients": 2, "tasks": 2}
    return {"backbone": f"local-dir:{tiny_folder}", "partitions": "iid", **sizes}


def built(config, results, name):
    output = Output(checked_plan(config, results), name)
    for job in output.jobs.values():
        ensure(job, results)
    output.publish()
    return output


def test_the_tests_are_scipys_and_holms():
    a, b = [3.0, 4.5, 5.0], [2.0, 2.5, 4.6]
    assert paired_p(np.subtract(a, b)) == pytest.approx(ttest_rel(a, b).pvalue)
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_ours_is_emphasised_and_tested(tmp_path):
    rows = {"methods": ["fedclip", "powder", "fedavg", "moafcl"], "metrics": "last_acc"}
    config = {"ours": "Powder", "seeds": [1, 2, 3], "comparison_note": "comment"}
    config |= {"experiments": {"main": rows | {"caption_latex": r"With $\beta$."}}}
    last = {"powder": (70, 71, 72), "fedclip": (60, 62, 62), "fedavg": (80, 82, 82)}
    output = Output(Plan(config, tmp_path), "main")
    fakes.finish(output, lambda r: [last.get(r.method, (75, 60, 70))[r.partition.seed - 1]] * 5)
    output.publish()
    lines = (tmp_path / "main.tex").read_text().splitlines()

    def line(start):
        return next(line for line in lines if line.startswith(start))

    assert r"71.00 $\pm$ 1.00" in line(r"\textbf{Powder (ours)}")
    assert r"\dagger" in line("FedCLIP")
    assert r"\ddagger" in line("FedAvg")
    assert "dagger" not in line("MoAFCL")
    assert "Not comparable" not in line(r"\caption{With $\beta$.")
    assert "Not comparable" in line("% Standard protocol")


def body_and_note(path):
    return path.read_text().partition(r"\midrule")[2].split(r"\bottomrule")


@pytest.mark.parametrize(("rivals", "marked"), [(["fedclip"], 1), (["fedclip", "fedavg"], 0)])
def test_less_forgetting_is_a_lead_and_each_rival_raises_the_bar(tmp_path, rivals, marked):
    rows = {"methods": ["powder", *rivals], "metrics": "forgetting"}
    config = {"ours": "powder", "seeds": [1, 2, 3], "experiments": {"main": rows}}
    lost = {"powder": (10, 10, 10), "fedclip": (14, 16, 19), "fedavg": (9, 10, 12)}
    assert 0.025 < ttest_rel(lost["powder"], lost["fedclip"]).pvalue < 0.05
    output = Output(Plan(config, tmp_path), "main")
    fakes.finish(output, lambda r: [70] * 4 + [70 - lost[r.method][r.partition.seed - 1]])
    output.publish()
    table, _ = body_and_note(tmp_path / "main.tex")
    assert (table.count(r"\dagger"), table.count(r"\ddagger")) == (marked, 0)


def test_a_difference_that_no_seed_changes_is_not_tested(tmp_path):
    rows = {"methods": ["fed_ridge", "zeroshot"], "metrics": ["last_acc", "traffic_mb"]}
    config = {"ours": "fed_ridge", "seeds": [1, 2, 3], "experiments": {"main": rows}}
    output = Output(Plan(config, tmp_path), "main")
    fakes.finish(output, lambda run: [70 if run.method == "fed_ridge" else 60] * 5).publish()
    table, note = body_and_note(tmp_path / "main.tex")
    assert (table.count("dagger"), table.count(r"\S")) == (0, 2)
    assert "seeds cannot test it" in note
    assert all(line.endswith(",") for line in (tmp_path / "main.csv").read_text().split()[1:])


def test_the_list_of_runs_shows_what_tells_them_apart(tmp_path, capfd):
    def listed(*filters):
        main(["runs", "--results", str(tmp_path), *filters])
        return capfd.readouterr().out

    base = {"methods": "fedclip", "partitions": "iid"}
    fakes.finish(Output(Plan(base | {"stop_after_round": 1}, tmp_path), "table1"))
    assert "round 1 of task 1" in listed()
    assert not {"backbone", "clients", "settings"} & set(listed().split())
    for keys in ({"backbone": "ViT-B-16-quickgelu:openai"}, {"clients": 3}, {"rounds": 7}):
        fakes.finish(Output(Plan(base | keys, tmp_path), "table1"))
    words = set(listed().split())
    assert {"ViT-B-16-quickgelu:openai", "clients", "rounds=7", "rounds=2"} <= words
    assert "clients" not in listed("clients=5").split()


def test_a_client_is_not_credited_with_the_luck_of_the_deal(small, tmp_path, caplog):
    shared = api.train("fed_ridge", config=small | {"clients": 5}, results=tmp_path)
    assert len(set(accuracy_by(shared.record.counts, "client")[-1])) > 1
    np.testing.assert_allclose(shared.clients, np.transpose([shared.steps] * 5))
    assert np.isnan(api.train("pfedmoap", config=small, results=tmp_path).clients).all()
    assert "evaluation: full" in caplog.text
    full = api.train("pfedmoap", config=small | {"evaluation": "full"}, results=tmp_path)
    np.testing.assert_allclose(full.clients.mean(axis=1), full.steps)


def test_train_says_when_it_has_trained_nothing(small, tmp_path, capfd):
    def said():
        keys = [f"{key}={value}" for key, value in small.items()]
        main(
            ["train", "fedclip", "--results", str(tmp_path), "--config", *keys, "stop_after_task=1"]
        )
        return "".join(capfd.readouterr())

    first = said()
    assert "(stopped after task 1, " in first
    assert "this result" not in first
    assert "this result is stored" in said()
    next(tmp_path.glob("runs/*/*/*")).joinpath("imported.txt").touch()
    assert "this result was imported" in said()


def test_the_best_trial_that_did_not_diverge_wins(tmp_path):
    output = Output(Plan({"methods": "fedclip", "tuning": {"trials": 4}}, tmp_path), "tuned")
    scores = dict(zip(output.jobs, (50, 70, 90, 60), strict=True))
    fakes.finish(output, lambda run: [scores[run.key]] * 5)
    _, second, third, _ = output.jobs.values()
    fakes.rewrite(third.output(tmp_path), '"n_train"', '"diverged": "at once", "n_train"')
    output.publish()
    tuned = yaml.safe_load((tmp_path / "tuned.yaml").read_text())["settings"]["fedclip"]
    assert tuned == {name: second.settings[name] for name in ("lr", "weight_decay")}


def test_axes_and_class_orders_reach_the_runs(tmp_path):
    sweep = {"clients": [2, 3], "beta": ["iid", 0.5], "rounds": [1, 3]}
    entry = {"methods": ["fedclip", "zeroshot"], "sweep": sweep, "class_orders": [1, 2]}
    output = Output(Plan({"experiments": {"x": entry | {"plot": "clients"}}}, tmp_path), "x")
    found = {
        (r.settings.get("rounds"), r.partition.clients, r.partition.scheme, r.partition.class_order)
        for r in output.jobs.values()
    }
    assert [set(values) for values in zip(*found, strict=True)] == [
        {1, 3, None}, {2, 3}, {"iid", "beta0.5"}, {1, 2},
    ]  # fmt: skip
    assert len(found) == 24
    fakes.finish(output)
    output.publish()
    assert (tmp_path / "x.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"sweep": {"clients": [0]}}, "clients is 0"),
        ({"plot": "clients"}, "unknown swept name"),
        ({"caption_latex": "$x"}, "do not pair up"),
        ({"metrics": "retained_acc"}, "go together"),
        ({"metrics": "retained_acc", "retained_on": "digits"}, "train on digits"),
    ],
)
def test_a_bad_experiment_is_refused_when_planning(tmp_path, entry, message):
    with pytest.raises(UserError, match=message):
        checked_plan({"experiments": {"x": {"methods": "fedclip"} | entry}}, tmp_path)


def test_every_method_gets_the_same_trials_and_no_test_image(tmp_path):
    runs = Output(Plan({"tuning": {"trials": 3}}, tmp_path), "tuned").jobs.values()
    methods = [run.method for run in runs]
    assert {methods.count(name) for name in methods if name != "fedduet"} == {3}
    assert {"fedavg", "powder", "fed_moments"} <= set(methods)
    assert all(run.data.validation == 0.2 for run in runs)


def test_a_package_with_two_phases_is_tuned_past_a_trial_that_diverges(small, tmp_path):
    (package := tmp_path / "twice").mkdir()
    (package / "__init__.py").write_text(TWO_PHASES)
    (package / "parts.py").write_text(PARTS)
    config = small | {"own_methods": [package], "methods": "twice"}
    keys = set(built(config, tmp_path, "tuned").jobs)
    tuned = yaml.safe_load((tmp_path / "tuned.yaml").read_text())
    assert tuned["settings"] == {"twice": {"explode": False}}
    runs = api.runs(tmp_path).sort_values("diverged")
    assert (list(runs["diverged"]), list(runs["avg_acc"].isna())) == ([False, True],) * 2
    log = api.result(runs["key"].iloc[0], tmp_path).record.exchanges
    assert [entry["exchange"] for entry in log[:4]] == ["round", "second"] * 2
    (package / "parts.py").write_text(PARTS.replace("7", "8"))
    assert not keys & set(Output(Plan(config, tmp_path), "tuned").jobs)


def test_retention_and_the_table_of_runs(small, tmp_path, capfd):
    other = str(stand_ins.own_data(tmp_path / "data") / "classes")
    entry = {"methods": "zeroshot,fedclip,fed_ridge", "metrics": "retained_acc"}
    built(small | {"experiments": {"x": entry | {"retained_on": other}}}, tmp_path, "x")
    runs = api.runs(tmp_path).set_index("method")
    plain = api.train("zeroshot", other, tasks=1, config=small, results=tmp_path)
    assert runs["retained_acc"]["zeroshot"] == pytest.approx(plain.last_acc)
    assert list(runs["retained_acc"].isna()) == [True, False, False]
    assert list(runs["trained_parameters"]) == [0, 2 * (32 * 32 + 32), 0]
    result = api.result(runs["key"]["fedclip"], tmp_path)
    assert np.isnan(result.matrix[0, 1])
    assert [result.matrix[1].mean(), result.clients[1].mean()] == pytest.approx(
        [result.last_acc] * 2
    )
    capfd.readouterr()
    main(["runs", "lr=1e-2", "--results", str(tmp_path), "--csv", "--columns", "method", "rounds"])
    assert capfd.readouterr().out == "method,rounds\nfedclip,2\n"


def test_tracking_shows_each_round_changes_no_key_and_cannot_end_a_run(
    small, tmp_path, monkeypatch
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setitem(tracking.BOARDS, "wandb", lambda *_: 1 / 0)
    shown = api.train("fedclip", config=small | {"track": "tensorboard,wandb"}, results=tmp_path)
    (events,) = tmp_path.glob("tensorboard/**/events*")
    board = EventAccumulator(str(events)).Reload()
    assert [event.step for event in board.Scalars("accuracy/sample")] == [1, 2, 3, 4]
    assert [e.value for e in board.Scalars("accuracy/after task")] == pytest.approx(shown.steps)
    plain = api.train("fedclip", config=small, results=tmp_path / "plain").record
    assert (plain.key, plain.exchanges) == (shown.record.key, shown.record.exchanges)


def test_weights_and_biases_without_a_network_keeps_its_log_for_later(tmp_path, monkeypatch):
    wandb = MagicMock()
    wandb.errors.CommError = ConnectionError
    wandb.init.side_effect = [ConnectionError("no answer"), offline := MagicMock()]
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    run = Plan({}, tmp_path).run("zeroshot", "digits", "iid", 5, 0)
    tracking.wandb(run, tmp_path, 0).write({"loss": 1}, 3)
    assert wandb.Settings.call_args.kwargs["init_timeout"] == 15
    assert wandb.init.call_args.kwargs["mode"] == "offline"
    offline.log.assert_called_once_with({"loss": 1, "round": 3})


@pytest.mark.process
def test_weights_and_biases_offline(small, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    api.train("fedclip", config=small | {"track": "wandb"}, results=tmp_path)
    (stored,) = tmp_path.glob("wandb/wandb/offline-run-*/*.wandb")
    assert b"accuracy/sample" in stored.read_bytes()
    assert "goes on without" not in caplog.text


@pytest.mark.parametrize(
    ("name", "second"), [("imagenet_r", "goldfish"), ("cub200", "Kind of Bird1")]
)
def test_the_newer_datasets_in_their_official_layouts(tmp_path, name, second):
    getattr(stand_ins, name)(tmp_path / "data")
    plan = Plan({"preset": "paper", "archives": tmp_path / "data", "verify": False}, tmp_path)
    store = Store(ensure(plan.data(name), tmp_path))
    assert (store.classes[1], len(store), store.is_test.sum()) == (second, 600, 200)
    assert [store.image(row).getpixel((0, 0))[0] for row in range(600)] == list(store.labels)
