"""From a configuration to runs."""

import json
from collections import Counter
from typing import Literal

import pytest

from fedduet.config import Config
from fedduet.config.spelling import respelt_settings
from fedduet.core.errors import UserError
from fedduet.core.source_code import ROOT
from fedduet.federation.settings import MethodSettings
from fedduet.paper.output import Output
from fedduet.paper.targets import REFERENCES, RIVALS
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import FULL_TUNING, PEFT, method_names

IN_TABLES = set(method_names()) - set(RIVALS)


@pytest.fixture
def keys(tmp_path):
    def keys(table="table1", **config):
        runs = Output(Plan(config, tmp_path), table).jobs.values()
        return {run.name + run.row: run.key for run in runs}

    return keys


def test_the_paper_preset_plans_the_whole_grid_once(tmp_path):
    plan = Plan({"preset": "paper"}, tmp_path)
    table1, table16 = (Output(plan, name).jobs for name in ("table1", "table16"))
    counts = Counter(run.method for run in table1.values())
    assert (
        sum(counts[method] for method in FULL_TUNING + PEFT) == 432 + 36
    )  # with the released code
    assert [counts[method] for method in REFERENCES] == [36] * 4
    assert table16.keys() < table1.keys()


def test_features_are_shared_by_methods_partitions_and_seeds(tmp_path):
    runs = Output(Plan({"preset": "paper"}, tmp_path), "table1").jobs.values()
    assert len({run.features.key for run in runs if run.features}) == 2 * 2
    assert {run.method for run in runs if run.features and run.features.test_only} == {"zeroshot"}
    tuned = {run.method for run in runs if not run.features}
    assert tuned >= {*FULL_TUNING, "fedduet", "local_only"}
    assert not tuned & {*PEFT, *REFERENCES} - {"fedduet", "local_only"}


def test_the_paper_preset_gives_every_method_the_papers_optimiser(tmp_path):
    paper, original = (
        Plan({"preset": "paper", "optimisers": o}, tmp_path) for o in ("paper", "original")
    )
    for method in FULL_TUNING + PEFT:
        own = paper.settings(method)
        assert (own.optimiser, own.lr, own.batch_size, own.weight_decay) == ("adam", 3e-5, 16, 0)
    assert (original.settings("pfedmoap").optimiser, original.settings("powder").lr) == (
        "sgd",
        0.005,
    )


def test_a_variant_stands_between_the_preset_and_its_own_settings(tmp_path):
    plan = Plan(
        {"preset": "quick", "settings": {"fedduet:released": {"weight_decay": "0.5"}}}, tmp_path
    )
    plain, released = plan.settings("fedduet"), plan.settings("fedduet:released")
    assert (plain.lr, released.lr, released.weight_decay, released.rounds) == (1e-3, 3e-4, 0.5, 6)


@pytest.mark.parametrize(
    ("change", "repeated"),
    [
        ({"settings": {"fedprox": {"mu": 0.123}}}, {"fedprox"}),
        ({"rounds": 7}, IN_TABLES - {"zeroshot", "fed_ridge", "fed_moments"}),
        ({"train_per_class": 3}, IN_TABLES),
        ({"mixed_precision": "always"}, set()),
        ({"mixed_precision": "false"}, IN_TABLES),
        ({"mixed_precision": "true"}, set()),
        ({"threads": 3, "device": "auto", "seeds": ["42", "1"], "tasks": "5"}, set()),
    ],
)
def test_a_change_repeats_only_the_runs_that_read_it(keys, change, repeated):
    before, after = keys(), keys(**change)
    assert {name.split("/")[0] for name in before if before[name] != after[name]} == repeated


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"round": 3}, "unknown key 'round'. Did you mean 'rounds'"),
        ({"preset": "papr"}, "Did you mean 'paper'"),
        ({"methods": ["fedprx"]}, "Did you mean 'fedprox'"),
        ({"methods": ["fedduet:relesed"]}, "Did you mean 'released'"),
        ({"methods": []}, "methods is"),
        ({"seeds": [1, 1]}, "1 is listed twice"),
        ({"datasets": ["cifar10"]}, "Did you mean 'cifar100'"),
        ({"partitions": ["beta0"]}, "'beta0' is no partition"),
        ({"tasks": [101]}, "101 tasks from 100 classes"),
        ({"settings": {"fedduet": {"top_k": 9}}}, r"top_k \(9\) exceeds experts \(8\)"),
        ({"settings": {"fedprox": {"muu": 1}}, "methods": "fedavg"}, "fedprox: unknown key 'muu'"),
        ({"partitions": ["beta-1"]}, "partitions.0 is 'beta-1'"),
        ({"rounds": True}, "rounds is True: it should be a number"),
        ({"mixed_precision": "cpu"}, "precision is .cpu.: it should be true, false or always"),
        ({"clients": 10**9}, "clients is 1000000000: .* less than or equal to 1000"),
        ({"seeds": list(range(10**6))}, r"seeds is \[0, 1, .*at most 100"),
        (
            {
                "seeds": list(range(100)),
                "tasks": list(range(1, 101)),
                "datasets": "digits,dtd,mtil",
            },
            "make 60000 runs; the limit is 20000",
        ),
        ({"settings": {"fedavg": {"epochs": 10**6}}}, "epochs is 1000000; the limit is 65536"),
        ({"settings": {"fedduet": {"pool_size": 1001}}}, "pool_size is 1001"),
        ({"settings": {"fedduet": {}, "Fed-Duet": {}}}, "one method is listed twice"),
        ({"methods": ["fedduet", "Fed-Duet"]}, "fedduet is listed twice"),
        ({"settings": ["fedduet"]}, "settings is"),
        ({"backbone": "ViT-B-16"}, "Write NAME:TAG"),
        ({"backbone": "local-dir:nowhere"}, "there is no nowhere/open_clip_config.json"),
        ({"preset": "quick", "archives": "nowhere"}, "nowhere is not a folder"),
    ],
)
def test_a_bad_configuration_is_refused_by_name(keys, config, message):
    with pytest.raises(UserError, match=message):
        keys(**config)


@pytest.mark.parametrize(
    ("spelt", "plain"),
    [
        ({"methods": "FED-DUET:Released, Fed-EWC"}, {"methods": ["fedduet:released", "fed_ewc"]}),
        ({"methods": "Federated ridge"}, {"methods": ["fed_ridge"]}),
        ({"mixed_precision": "Always"}, {"mixed_precision": "always"}),
        ({"datasets": "Tiny_ImageNet"}, {"datasets": ["tinyimagenet"]}),
        ({"partitions": ["IID", "Beta 5e-1"]}, {"partitions": ["iid", "beta0.5"]}),
        ({"optimisers": "Paper", "settings": None}, {"optimisers": "paper"}),
        ({"preset": " Demo", "own_methods": "null"}, {}),
        (
            {"settings": {"FedAvg": {"optimiser": "SGD"}}},
            {"settings": {"fedavg": {"optimiser": "sgd"}}},
        ),
    ],
)
def test_ordinary_spellings_plan_the_same_runs(keys, spelt, plain):
    assert keys(**spelt) == keys(**plain)


def test_a_choice_of_an_own_method_is_read_in_any_case():
    class Settings(MethodSettings):
        norm: Literal["L1", "L2"] | None = None
        words: Literal["auto"] | str = "auto"

    given = {"norm": "l2", "words": "A Photo"}
    assert respelt_settings(Settings, given) == {"norm": "L2", "words": "A Photo"}


def test_the_schema_and_the_manual_are_in_step_with_the_configuration():
    schema = json.loads((ROOT / "workflow" / "schemas" / "config.schema.json").read_text())
    assert schema == Config.model_json_schema(), "write it anew: see docs/development.md"
    manual = (ROOT / "docs" / "configuration.md").read_text()
    assert not [key for key in Config.model_fields if f"`{key}`" not in manual]
