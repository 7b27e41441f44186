"""No configuration gives a wrong row, or a traceback."""

import random
import shutil

import pytest
import safetensors.torch
import torch

from fedduet import api
from fedduet.cli import main
from fedduet.config import Config
from fedduet.config.yaml_files import read_yaml
from fedduet.core.errors import UserError
from fedduet.core.source_code import ROOT
from fedduet.paper.output import Output, checked_plan
from fedduet.pipeline.plan import Plan
from tests import fakes

ATOMS = [
    None, True, 0, 1, 3, -1, 2**70, 0.5, float("nan"), "", " ", "~no-such-user/x", "a\0b",
    "x" * 5000, "{}", "1e999", "iid", "beta1e-400", "sites", "fedduet:", ":", "fedavg:joint",
    "mtil", "paper", "a.csv", "a.pt", ".", "local-dir:", "local-dir:~no-such-user", "hf-hub:", "β",
    "\ud800", "1,2", b"bytes",
]  # fmt: skip
INNER = [
    "fedduet",
    "fedclip:x",
    "lr",
    "rounds",
    "methods",
    "sweep",
    "folders",
    "class_names",
    "a",
    1,
]


def anything(rng, depth=0):
    kind = rng.random() if depth < 3 else 0
    if kind < 0.55:
        return rng.choice(ATOMS)
    if kind < 0.75:
        return [anything(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {rng.choice(INNER): anything(rng, depth + 1) for _ in range(rng.randrange(3))}


def test_any_configuration_plans_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedduet.pipeline.plan._check_tag", lambda *_: None)  # it starts a process
    rng, planned, crashes = random.Random(0), 0, {}
    keys = [key for key in Config.model_fields if key != "store"]
    single = [{key: atom} for key in keys for atom in ATOMS]
    mixed = [
        {k: anything(rng) for k in rng.sample([*keys, 1], rng.randint(1, 2))} for _ in range(300)
    ]
    for config in single + mixed:
        try:
            Output(checked_plan({"methods": "fedclip", **config}, tmp_path), "table1")
            planned += 1
        except UserError:
            pass
        except Exception as error:
            crashes[ascii(error)[:90]] = ascii(config)[:90]
    assert not crashes
    assert planned > 100


def test_a_variant_keeps_what_defines_it_unless_it_is_named(tmp_path):
    tuned = {"fedduet": {"cross_modal_weight": 3, "experts": 4}}
    plan = Plan({"settings": tuned}, tmp_path)
    plain, released = plan.settings("fedduet"), plan.settings("fedduet:released")
    assert (plain.cross_modal_weight, released.cross_modal_weight, released.experts) == (3, 0, 4)
    plan = Plan({"settings": tuned | {"Fed-Duet:Released": {"cross_modal_weight": 2}}}, tmp_path)
    weights = [plan.settings(row).cross_modal_weight for row in ("fedduet", "fedduet:released")]
    assert weights == [3, 2]


def test_rows_that_are_the_same_runs_are_remarked_on(tmp_path):
    config = {"methods": "fedavg,fedavg:released", "settings": {"fedavg": {"keeps_last": True}}}
    fakes.finish(Output(Plan(config, tmp_path), "table1")).publish()
    assert "the same runs: FedAvg; FedAvg (released code)." in (tmp_path / "table1.tex").read_text()


def test_two_methods_with_one_label_have_two_rows(tmp_path):
    file = shutil.copy(ROOT / "fedduet/methods/fedprox.py", tmp_path / "mine.py")
    plan = Plan({"own_methods": [file], "methods": "fedprox,mine"}, tmp_path)
    fakes.finish(Output(plan, "table1"), lambda run: [len(run.method)] * 5).publish()
    table = (tmp_path / "table1.tex").read_text()
    assert r"FedProx & \textbf{7.00}" in table
    assert "FedProx (mine) & 4.00" in table


@pytest.mark.parametrize(
    "text", ["rounds: 1\nclients: 2\nrounds: 3", "settings:\n  fedprox: {mu: 1,\n    mu: 2}"]
)
def test_a_key_written_twice_is_refused(tmp_path, text):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=r"is written twice, in lines [12] and 3"):
        read_yaml(path)
    path.write_text("a: &a {x: 1}\nb: {<<: *a, x: 2}")
    assert read_yaml(path)["b"] == {"x": 2}


def test_a_checkpoint_file_is_a_backbone(tmp_path, tiny_folder):
    def run(backbone):
        config = {"backbone": str(backbone), "train_per_class": 1, "test_per_class": 1}
        return api.train("zeroshot", config=config, results=tmp_path / "results")

    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    weights = safetensors.torch.load_file(file := folder / "open_clip_model.safetensors")
    first = run(file)
    assert run(f"local-dir:{folder}").path == first.path
    torch.save({"state_dict": weights | {"logit_scale": torch.tensor(1.0)}}, folder / "epoch_3.pt")
    assert run(folder / "epoch_3.pt").steps == first.steps
    scales = {
        safetensors.torch.load_file(path)["logit_scale"].item()
        for path in tmp_path.glob("results/store/backbones/*/*.safetensors")
    }
    assert scales == {weights["logit_scale"].item(), 1}
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match="cannot load the backbone"):
        run(file)
    with pytest.raises(UserError, match="so name its architecture"):
        run(file.rename(tmp_path / "alone.safetensors"))


def test_cut_weights_in_the_store_are_fetched_again(tmp_path, tiny_folder, caplog):
    config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 1, "test_per_class": 1}
    first = api.train("zeroshot", config=config, results=tmp_path)
    (path,) = tmp_path.glob("store/backbones/*/*.safetensors")
    path.write_bytes(path.read_bytes()[:-100])
    assert api.train("zeroshot", seed=1, config=config, results=tmp_path).steps == first.steps
    assert f"{path} is damaged" in caplog.text


def test_a_key_twice_on_the_command_line_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["methods", "--config", "settings={fedprox: {mu: 1}, fedprox: {}}"])
    assert "the key fedprox is written twice" in capsys.readouterr().err


def test_a_file_means_what_a_person_reads_in_it(tmp_path):
    (path := tmp_path / "config.yaml").write_text(
        "seeds: [042, 010]\nverify: no\n"
        "data_options: {x: {class_names: {007: no, 1.10: None, null: 12:30}, split_column: None}}"
    )
    config = Plan(read_yaml(path), tmp_path).config
    assert (config.seeds, config.verify) == ([42, 10], False)
    reading = config.data_options["x"]
    assert reading.class_names == {"007": "no", "1.10": "None", "null": "12:30"}
    assert reading.split_column == "None"


def test_a_preset_is_read_as_a_configuration_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (presets := tmp_path / "workflow/presets").mkdir(parents=True)

    def plan(settings, **keys):
        (presets / "mine.yaml").write_text(f"methods: [Fed-Duet]\nsettings: {{{settings}}}")
        return Plan({"preset": "mine"} | keys)

    mine = plan("FedCLIP: {lr: 0.5, rounds: 3}, 'fedduet:released': {lr: 0.25}")
    assert (mine.settings("fedclip").lr, mine.settings("fedclip").rounds) == (0.5, 3)
    assert [mine.settings(row).lr for row in ("fedduet", "fedduet:released")] == [3e-5, 0.25]
    assert mine.changed_settings("fedduet:released") == {"lr": 0.25}
    assert plan("FedCLIP: {rounds: 3}", rounds=4).settings("fedclip").rounds == 4
    for typo in ("fedclpi: {lr: 1}", "fedprox: {lrr: 1}", "'fedduet:relased': {lr: 1}"):
        with pytest.raises(UserError, match=r"preset mine: .*Did you mean"):
            plan(typo)


def test_the_papers_optimiser_is_for_the_papers_methods(tmp_path):
    plan = Plan({"preset": "paper", "own_methods": ROOT / "examples/promptfl.py"}, tmp_path)
    assert (plan.settings("fedclip").lr, plan.settings("promptfl").lr) == (3e-5, 2e-3)
    assert plan.settings("lorm") == type(plan.settings("lorm"))(rounds=10)
    trials = Output(plan.varied({"methods": "promptfl"}), "tuned").jobs.values()
    assert {run.settings["optimiser"] for run in trials} == {"sgd"}


def test_other_projects_order_files_and_templates(tmp_path):
    (path := tmp_path / "options.yaml").write_text("dataset: x\norder:\n  - [2, 0, 1]\n")
    config = Config(class_order=str(path), template=["a {c}.", "{classname} art"])
    assert (config.class_order, config.template) == ((2, 0, 1), ["a {}.", "{} art"])
    path.write_text("order: [[0, 1], [1, 0]]")
    with pytest.raises(UserError, match="holds 2 orders"):
        Plan({"class_order": str(path)}, tmp_path)
