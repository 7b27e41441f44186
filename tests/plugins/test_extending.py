"""Own methods and experiments, the Python API, saved models, and `fedduet init`."""

import csv
import io
import os
import shutil
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
from PIL import Image

import fedduet
from fedduet import api
from fedduet.check.world import pattern_store
from fedduet.cli import main
from fedduet.core.errors import UserError
from fedduet.core.source_code import ROOT
from fedduet.data.store import Store
from fedduet.federation.record import Record
from fedduet.paper.csv_files import as_csv
from fedduet.paper.experiments import TARGETS
from fedduet.paper.measures import Results
from fedduet.paper.output import Output, checked_plan
from fedduet.paper.report import write
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.cost.estimate import megabytes
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import FULL_TUNING
from fedduet.runs.jobs import Run
from tests import fakes
from tests.project import call, edit

PROMPTFL, AWKWARD = ROOT / "examples" / "promptfl.py", "R&D_50% <b>"


@pytest.fixture
def config(tmp_path, tiny_folder):
    """Nine classes of patterns in class folders, one of which has an awkward name."""
    store = pattern_store(tmp_path / "store", train=10, test=0)
    for row, label in enumerate(store.labels):
        folder = tmp_path / AWKWARD / [AWKWARD, *store.classes[1:]][label]
        folder.mkdir(parents=True, exist_ok=True)
        store.image(row).save(folder / f"{row}.png")
    data = {"datasets": tmp_path / AWKWARD, "tasks": 3, "partitions": "iid", "clients": 2}
    return data | {"backbone": f"local-dir:{tiny_folder}"}


def test_an_own_method_is_in_every_comparison_and_changes_no_other_run(tmp_path):
    before = set(Output(Plan({}, tmp_path), "report").jobs)
    order = Output(Plan({"own_methods": str(PROMPTFL)}, tmp_path), "report")
    assert {job.method for key, job in order.jobs.items() if key not in before} == {"promptfl"}
    assert before < set(order.jobs)
    for section in order.sections:
        rows = {
            job.method
            for job in Output(order.plan, section.name).jobs.values()
            if isinstance(job, Run)
        }
        assert ("promptfl" in rows) == any(part.methods for part in TARGETS[section.name].parts)


def test_an_edit_takes_effect_within_one_process(config, tmp_path):
    file, built_on = shutil.copy(PROMPTFL, tmp_path), tmp_path / "My Method.py"
    lines = (f"{name} = promptfl.{name}" for name in ("ABOUT", "Settings", "METHOD"))
    built_on.write_text("\n".join(["from fedduet.methods import promptfl", *lines]))
    how = {"config": config | {"own_methods": [file, built_on]}, "results": tmp_path}
    first = api.train("My Method", **how)
    assert first.record.exchanges[0]["bytes_up"] == 2 * (16 * 16 * 4 + 8)  # whatever the classes
    edit(
        tmp_path / "promptfl.py",
        '"count": shard.count',
        '"count": shard.count, "more": shard.count',
    )
    assert api.train("my_method", **how).record.exchanges[0]["bytes_up"] == 2 * (16 * 16 * 4 + 16)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mine.py", None, "mine.py is not a Python file"),
        ("FedAvg.py", "", "FedAvg.py has the name of .*fedavg.py"),
        ("mine.py", "x = (", "mine.py, line 1"),
        ("mine.py", "x = 1", "mine.py must define ABOUT"),
        ("mine.py", "x = 1\nimport absent", "mine.py, line 2: ModuleNotFoundError"),
    ],
)
def test_a_faulty_method_file_is_named(tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        Output(Plan({"own_methods": [tmp_path / name]}, tmp_path), "table1")


@pytest.mark.process
def test_check_fails_a_method_that_uploads_private_state(tmp_path):
    file = shutil.copy(PROMPTFL, tmp_path / "leaky.py")
    edit(
        file,
        '        return {"prompt/context": keep',
        '        client["own"] = keep(context)\n        return {"prompt/context": keep',
    )
    only = {"PYTEST_ADDOPTS": "-k never_sent", "PYTHONPATH": str(ROOT)}
    assert "1 failed" in call(tmp_path, "fedduet", "check", file, succeeds=False, **only)
    assert "1 passed" in call(tmp_path, "fedduet", "check", file, "--public=own", **only)


def test_awkward_names_stay_text(config, tmp_path, pdflatex):
    file = shutil.copy(PROMPTFL, tmp_path / f"{AWKWARD}.py")
    edit(file, '"PromptFL", f', f"{AWKWARD!r}, f")
    own = {"own_methods": [file], "methods": [AWKWARD, "fedduet"], "tasks": 5}
    own["experiments"] = {"mine": {"methods": AWKWARD, "caption": AWKWARD}}
    plan = checked_plan(config | own, tmp_path)
    for name in ("table1", "figure2", "mine"):
        fakes.finish(Output(plan, name)).publish()
    subprocess.run([*pdflatex, "mine.tex"], cwd=tmp_path, check=True)
    assert (tmp_path / "mine.tex").read_text().count(r"R\&D\_50\% \textless{}b\textgreater{}") == 4
    assert AWKWARD in subprocess.getoutput(f"pdftotext {tmp_path}/figure2.pdf -")

    page, comparison, claims = write(
        Output(plan, "report").request, Results(tmp_path, partial=True)
    )
    assert "<th>R&amp;D_50% &lt;b&gt;</th>" in page.decode()
    assert AWKWARD not in page.decode()
    assert 'id="mine"' in page.decode()
    checks = [row["check"] for row in csv.DictReader(io.StringIO(claims.decode()))]
    assert f"{AWKWARD}, IID, T=5, Avg: against {AWKWARD}" in checks
    rows = csv.DictReader(io.StringIO(comparison.decode()))
    assert not any(row["printed"] for row in rows if row["dataset"] == "r_d_50_b")


def test_no_text_becomes_a_formula():
    assert as_csv("abcd", [["=1+1", "-cmd", "-0.5", -0.5]]).endswith(b"'=1+1,'-cmd,-0.5,-0.5\n")


def test_an_experiment_crosses_its_sweep_and_shares_runs(tmp_path):
    sweep = {"methods": "Fed-Duet,local_only", "sweep": {"experts": [4, "8"], "top_k": [1, 2]}}
    held_out = {"methods": "zeroshot", "validation": "0.5", "partitions": "β=0.3", "seeds": "1,2"}
    plan = checked_plan({"experiments": {"train": sweep, "held_out": held_out}}, tmp_path)
    runs = Output(plan, "train").jobs
    assert len(runs) == 8
    assert len(runs.keys() & Output(plan, "table1").jobs) == 2
    runs = Output(plan, "held_out").jobs
    assert runs.keys() <= plan.jobs.keys()
    assert [(r.data.validation, r.partition.scheme) for r in runs.values()] == [
        (0.5, "beta0.3")
    ] * 2


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("a", {"swep": {}}, "experiments.a: unknown key 'swep'. Did you mean 'sweep'"),
        ("a", {"sweep": {"nu": [1]}}, "experiments.a: settings of fedprox: unknown key 'nu'"),
        ("a", {"sweep": {"mu": [-1]}}, "mu is -1"),
        ("a", {"sweep": {"mu": []}}, r"experiments.a.sweep.mu is \[\]"),
        ("a", {"metrics": "avg"}, "unknown metric 'avg'"),
        ("a", {"metrics": "alignment", "datasets": "mtil"}, "unknown metric 'alignment'"),
        ("a", {"datasets": "mtil,digits"}, "different kinds of stream"),
        ("table1", {}, "the name of another output"),
        ("../a", {}, "a name has small letters"),
    ],
)
def test_a_faulty_experiment_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(UserError, match=message):
        checked_plan({"experiments": {name: {"methods": "fedprox"} | changes}}, tmp_path)


@pytest.mark.parametrize("method", ["fedduet", "fedavg", "fed_ridge", "pfedmoap"])
def test_a_saved_model_predicts_as_its_run_was_scored(config, tmp_path, method):
    config |= {"evaluation": "full"}
    result = api.train(method, save=True, config=config, results=tmp_path / "results")
    assert api.train(method, config=config, results=tmp_path / "results") == result._replace(
        models=[]
    )
    store = Store(next(tmp_path.glob("results/store/images/*/*/manifest.json")))
    files = [tmp_path / AWKWARD / name for name in store.names[store.is_test]]
    moved = shutil.copytree(result.models[0].parent, tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "results")
    found = []
    for client in range(2):
        found.append(guesses := api.load_model(moved / f"client{client}.npz").predict(files))
        counts = [c.correct for c in result.record.counts if (c.step, c.client) == (2, client)]
        assert sum(guess.label == guess.path.parent.name for guess in guesses) == sum(counts)
    assert (found[0] != found[1]) == (method in ("fedduet", "pfedmoap"))


def test_train_and_predict_from_the_command_line(config, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["--dataset", AWKWARD, "--tasks=3", "--config", f"backbone={config['backbone']}"]
    main(["train", "fed_ridge", "--save", *words])
    scores, _, model, *others = capsys.readouterr().out.splitlines()
    assert (scores, len(others)) == ("Avg 100.00, Last 100.00", 4)

    larger = Image.open(f"{AWKWARD}/{AWKWARD}/0.png").resize((300, 300), Image.Resampling.NEAREST)
    larger.save("a, b.JPG", quality=100)
    main(["predict", model, "a, b.JPG"])
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["path"], row["label"]) == ("a, b.JPG", AWKWARD)

    np.savez("other.npz", format="fedduet-record", version=1)
    for arguments, message in (
        ([model, "absent.png"], "absent.png"),
        ([model, "other.npz"], "other.npz is not a readable image"),
        (["other.npz", "a, b.JPG"], "other.npz is not a fedduet-model file"),
    ):
        with pytest.raises(SystemExit):
            main(["predict", *arguments])
        assert message in capsys.readouterr().err


def test_init_overwrites_nothing_and_its_presets_are_the_ones_in_force(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    main(["init", "."])
    assert not list(tmp_path.rglob("*.smk"))
    (tmp_path / "workflow/presets/mine.yaml").write_text("rounds: 7")
    (tmp_path / "config.yaml").write_text("preset: mine")
    assert Plan({"preset": "mine"}).config.rounds == 7
    (tmp_path / "Snakefile").unlink()
    main(["init", "."])
    assert (tmp_path / "config.yaml").read_text() == "preset: mine"
    assert "stay as they are: see config.yaml." in capsys.readouterr().out
    assert "include: RULES" in (tmp_path / "Snakefile").read_text()


def test_all_that_build_on_fedavg_ask_for_its_memory(tmp_path):
    (own := tmp_path / "mine.py").write_text((ROOT / "fedduet/methods/fedprox.py").read_text())
    plan = Plan({"own_methods": [str(own)]}, tmp_path)
    asked = {m: megabytes(plan.run(m, "digits", "iid", 5, 1)) for m in plan.methods.names}
    assert {m for m in asked if asked[m] > asked["fedclip"]} == {*FULL_TUNING, "mine"}


def test_two_plans_with_methods_of_one_name_do_not_disturb_each_other(config, tmp_path):
    plans, before = [], dict(os.environ)
    for length in (4, 8):
        (file := tmp_path / str(length) / "mine.py").parent.mkdir()
        file.write_text(PROMPTFL.read_text().replace("= 16", f"= {length}"))
        plans.append(Plan(config | {"own_methods": [file]}, tmp_path / "results"))
    assert "mine" not in Plan({}, tmp_path).methods.names
    for plan, length in zip(plans, (4, 8), strict=True):
        run = plan.run("mine", plan.listed_datasets[0], "iid", 3, 0)
        record = Record.read(ensure(run, plan.results, plan.config.compute()))
        assert record.exchanges[0]["bytes_up"] == 2 * (length * 16 * 4 + 8)
    assert dict(os.environ) == before


def test_a_model_of_an_own_method_loads_where_it_was_trained(config, tmp_path):
    config |= {"own_methods": [shutil.copy(PROMPTFL, tmp_path / "here.py")]}
    result = api.train("here", save=True, config=config, results=tmp_path / "results")
    assert len(api.load_model(result.models[0]).classes) == 9


@pytest.mark.process
def test_planning_sees_what_python_sees_and_then_needs_no_torch(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from pathlib import Path\n"
        "from fedduet.federation.settings import About, MethodSettings\n"
        "from fedduet.methods.zeroshot import METHOD\n"
        "LENGTH = 8\n"
        "LENGTH *= int(Path(__file__).with_name('factor.txt').read_text())\n"
        "ABOUT = About('Mine', files=['factor.txt'])\n"
        "class Settings(MethodSettings):\n"
        "    length: int = LENGTH\n"
    )

    def listed():
        words = "methods", "mine", "--config", "own_methods=mine.py"
        paths = os.pathsep.join([str(tmp_path), str(ROOT)])
        return call(tmp_path, "fedduet", *words, PYTHONPATH=paths)

    for factor in (2, 3):
        (tmp_path / "factor.txt").write_text(str(factor))
        assert f"length: {8 * factor}" in listed()
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    assert "length: 24" in listed()


@pytest.mark.parametrize(
    "file", ["v1/promptfl.py", "v2/examples/promptfl.py", "v2/examples/lora.py"]
)
def test_the_examples_of_earlier_releases_run_unchanged(file, config, tmp_path):
    old = ROOT / "tests" / "samples" / file

    def record(path):
        how = config | {"own_methods": [path], "rounds": 1}
        return api.train(path.stem, config=how, results=tmp_path).record

    assert record(old).counts.packed() == record(ROOT / "examples" / old.name).counts.packed()


def test_every_public_name_has_one_home_and_torch_waits_until_it_is_needed():
    for name in fedduet.HOMES:
        assert getattr(fedduet, name) is vars(import_module(fedduet.HOMES[name]))[name]
    assert fedduet.Record is Record
    script = "import sys\nfrom fedduet import About, TrainSettings\nprint('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
