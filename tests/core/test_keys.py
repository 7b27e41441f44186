"""What a key covers, what it does not, and the reason that is given when it changes."""

import json
import shutil
from pathlib import Path
from typing import Annotated

import pytest

from fedduet import api
from fedduet.check import stand_ins
from fedduet.core.errors import UserError
from fedduet.core.source_code import source_hash
from fedduet.federation.record import IMPORTED, Record
from fedduet.federation.settings import AsBefore, MethodSettings
from fedduet.paper.due import announce
from fedduet.paper.measures import Stored
from fedduet.paper.output import Output
from fedduet.pipeline import revisions
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from fedduet.runs import bundle
from fedduet.runs.repeats import explain
from tests import fakes
from tests.project import edit

FIRST = json.loads(
    Path(__file__).parents[1].joinpath("samples").joinpath("v1/keys.json").read_text()
)
OWN = """
from pathlib import Path

from fedduet.federation.settings import About
from fedduet.methods.zeroshot import Settings, ZeroShot
from helpers.text import START

ABOUT = About("Mine", features=True, files=["words.txt"])


class METHOD(ZeroShot):
    def predictor(self, client, message, classes):
        words = START + Path(__file__).with_name("words.txt").read_text()
        text = self.template(classes, words)
        return lambda batch: self.compare(batch.frozen("image"), text)
"""


def run_of(config, results, method="fedclip"):
    return Plan(config, results).run(method, "digits", "iid", 5, 42)


def finished(config, results):
    return fakes.finish(Output(Plan(config, results), "table1"))


def reasons(config, results):
    return explain(Output(Plan(config, results), "table1").jobs.values(), results)


@pytest.mark.parametrize("preset", ["demo", "paper"])
def test_runs_have_the_keys_of_the_first_release(preset, tmp_path):
    """Apart from those whose methods have been corrected, or whose demo settings have changed."""
    plan, dataset = Plan({"preset": preset}, tmp_path), {"demo": "digits", "paper": "cifar100"}
    changed = {"fed_cprompt", "fedduet:released", "fedweit", "fedknow", "moafcl", "powder"}
    changed |= {"fedprox", "fedclip"} if preset == "demo" else set()
    now = {row: plan.run(row, dataset[preset], "iid", 5, 42).key for row in FIRST[preset]}
    assert {row for row in now if now[row] != FIRST[preset][row]} == changed


def test_16_bits_have_one_key_on_a_gpu_and_a_cpu(tmp_path):
    true, always, false = (
        run_of({"mixed_precision": v}, tmp_path) for v in (True, "always", False)
    )
    assert true.key == always.key != false.key
    assert (true.precision, always.precision, always.features.precision) == (True, *["always"] * 2)


@pytest.mark.parametrize(
    ("before", "after", "same"),
    [
        ('A = About("x", features=True)', 'A = About("y", features=True)', True),
        ('S = Source(label="x", side=1)', 'S = Source(label="y", side=1)', True),
        ('raise UserError(f"no {x}")', 'raise UserError("none")', True),
        ('log.info("a %s", x)', 'log.info("b %s", x)', True),
        ('A = About("x", features=True)', 'A = About("x", features=False)', False),
        ('raise UserError("x")', 'raise TypeError("x")', False),
        ('words("a photo")', 'words("a sketch")', False),
    ],
)
def test_display_text_is_no_part_of_a_fingerprint(before, after, same):
    assert (source_hash(before.encode()) == source_hash(after.encode())) == same


def test_a_new_setting_stays_out_of_the_key_at_its_old_value(tmp_path):
    class Settings(MethodSettings):
        gamma: Annotated[float, AsBefore(0)] = 0.5

    def key(settings):
        return run.replaced(settings=settings.model_dump(), as_before=settings.as_before()).key

    run = run_of({}, tmp_path, "zeroshot")
    assert key(Settings(gamma=0)) == run.key != key(Settings())


def test_an_own_methods_modules_and_data_files_are_in_its_key(tmp_path, tiny_folder):
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/text.py").write_text("from .more import START\n")
    (more := tmp_path / "helpers/more.py").write_text('START = "a "\n')
    (words := tmp_path / "words.txt").write_text("photo of")
    (tmp_path / "mine.py").write_text(OWN)
    config = {"own_methods": str(tmp_path / "mine.py"), "backbone": f"local-dir:{tiny_folder}"}
    config |= {"methods": "mine", "partitions": "iid", "train_per_class": 1, "test_per_class": 2}

    def text():
        path = api.train("mine", config=config, results=tmp_path).path
        return Stored(path).array("task/0/text_sum"), path

    first, _ = text()
    edit(more, "a ", "no ")
    assert reasons(config, tmp_path) == ["1 run repeats: helpers/more.py changed"]
    second, _ = text()
    words.write_text("sketch of")
    assert reasons(config, tmp_path) == ["1 run repeats: words.txt changed"]
    third, path = text()
    assert len({own.tobytes() for own in (first, second, third)}) == 3

    table = Output(Plan(config, tmp_path), "table1").request.key
    edit(tmp_path / "mine.py", '"Mine"', '"Ours"')
    assert text()[1] == path
    assert Output(Plan(config, tmp_path), "table1").request.key != table
    words.unlink()
    with pytest.raises(UserError, match=r"declares the file 'words\.txt'"):
        text()


def test_a_folder_with_two_models_is_refused_and_two_formats_are_told_apart(tmp_path, tiny_folder):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    config = {"backbone": f"local-dir:{folder}"}
    (second := folder / "tuned.safetensors").write_text("other weights")
    with pytest.raises(UserError, match=r"several weight files \(open_clip_model.*, tuned"):
        Plan(config, tmp_path)
    second = second.rename(folder / "open_clip_pytorch_model.bin")
    before = run_of(config, tmp_path).key
    (folder / "open_clip_model.safetensors").rename(folder / "model.safetensors")
    assert run_of(config, tmp_path).key != before  # open_clip now reads the other file


def test_a_renamed_folder_of_own_data_keeps_its_runs_under_its_new_label(tmp_path):
    folder = stand_ins.own_data(tmp_path) / "classes"
    before = finished({"datasets": str(folder), "methods": "zeroshot"}, tmp_path)
    folder = folder.rename(tmp_path / "Birds")
    after = Output(Plan({"datasets": str(folder), "methods": "zeroshot"}, tmp_path), "table1")
    assert list(after.jobs) == list(before.jobs)
    after.publish()
    assert "Birds: 1,200 training" in (tmp_path / "table1.tex").read_text()
    ensure(next(iter(after.jobs.values())).data, tmp_path)
    (folder / "bus/0.png").write_bytes(stand_ins.noise("another"))
    changed = Output(Plan({"datasets": str(folder), "methods": "zeroshot"}, tmp_path), "table1")
    assert not set(changed.jobs) & set(before.jobs)


def test_each_cause_gets_a_line_and_a_new_run_gets_none(tmp_path):
    config = {"methods": ["fedavg", "fedclip", "zeroshot"]}
    finished(config | {"settings": {"fedavg": {"lr": 1e-3}}}, tmp_path)
    assert reasons(config | {"settings": {"fedavg": {"lr": 3e-4}}, "clients": 3}, tmp_path) == [
        "6 runs repeat: clients: 5 → 3",
        "2 runs repeat: lr: 1e-3 → 3e-4",
    ]
    assert reasons({"methods": ["fedclip", "fedduet"], "seeds": [42, 7]}, tmp_path) == []
    finished({"methods": "fedduet"}, tmp_path)
    assert explain(Output(Plan({}, tmp_path), "table15").jobs.values(), tmp_path) == []


@pytest.mark.parametrize("sweep", [{"clients": [5, 3]}, {"clients": [3]}, {"class_order": [1]}])
def test_a_run_that_is_still_wanted_is_no_earlier_version_of_a_new_one(sweep, tmp_path, capsys):
    config = {"methods": "fedclip", "partitions": "iid"}
    finished(config, tmp_path)
    plan = Plan(
        config | {"experiments": {"mine": {"methods": "fedclip", "sweep": sweep}}}, tmp_path
    )
    for name in ("table1", "mine"):
        announce(Output(plan, name))
    assert capsys.readouterr().err == ""
    jobs = [job for name in ("mine", "table1") for job in Output(plan, name).jobs.values()]
    assert explain(jobs, tmp_path) == []


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"float32"', '"bfloat16"', "mix precisions: bfloat16; float32."),
        ('"float32"', '"float32 then bfloat16"', "mix precisions: bfloat16; float32."),
        ('"An abacus"', '"A GPU"', "mix devices: A GPU; An abacus."),
        ('"libraries": {}', '"libraries": {"torch": "2.1"}', "mix versions of torch: 2.1; unknown"),
        ('"libraries": {}', '"libraries": {"pillow": "9"}', "mix versions of pillow: 9; unknown"),
        ('"libraries": {}', '"libraries": {"open_clip_torch": "3"}', "of open_clip_torch: 3; "),
    ],
)
def test_a_table_that_mixes_what_no_key_covers_says_so(old, new, said, tmp_path):
    order = finished({"methods": "zeroshot"}, tmp_path)
    assert " mix " not in fakes.caption(order)
    fakes.rewrite(next(iter(order.jobs.values())).output(tmp_path), old, new)
    assert said in fakes.caption(order)


def test_a_table_in_16_bits_says_so(tmp_path):
    order = finished({"methods": "zeroshot"}, tmp_path)
    assert "towers ran" not in fakes.caption(order)
    for job in order.jobs.values():
        fakes.rewrite(job.output(tmp_path), '"float32"', '"bfloat16"')
    assert "The towers ran in bfloat16." in fakes.caption(order)


def test_imported_runs_and_trials_are_no_earlier_versions(tmp_path):
    config = {"methods": "fedclip", "partitions": "iid"}
    (run,) = finished(config | {"clients": 3}, tmp_path).jobs.values()
    run.output(tmp_path).with_name(IMPORTED).touch()
    finished(config | {"validation": 0.5}, tmp_path)
    assert reasons(config, tmp_path) == []


def test_adding_retained_on_is_named_as_the_cause(tmp_path):
    config = {"methods": "fedclip", "partitions": "iid"}
    finished(config, tmp_path)
    entry = {"methods": "fedclip", "metrics": "retained_acc", "retained_on": "cifar100"}
    jobs = Output(Plan(config | {"experiments": {"x": entry}}, tmp_path), "x").jobs
    assert explain(jobs.values(), tmp_path) == ["1 run repeats: retained_on: unset → cifar100"]


def test_explaining_a_sweep_reads_each_record_once(tmp_path, monkeypatch):
    def sweep(rounds):
        entry = {"methods": "fedclip", "sweep": {"batch_size": list(range(1, 31))}}
        return Output(Plan({"rounds": rounds, "experiments": {"x": entry}}, tmp_path), "x")

    fakes.finish(sweep(2))
    reads, read = [], Record.read
    monkeypatch.setattr(Record, "read", lambda path: reads.append(path) or read(path))
    assert explain(sweep(3).jobs.values(), tmp_path) == ["30 runs repeat: rounds: 2 → 3"]
    assert len(reads) == 30


def test_a_hubs_model_stays_at_the_revision_that_was_first_used(tmp_path, monkeypatch):
    def source(head, results, **how):
        revisions._latest.cache_clear()
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: f"{head * 40}/a")
        plan = Plan({"backbone": "hf-hub:lab/tiny", "methods": "zeroshot"}, results, **how)
        return plan, plan.run("zeroshot", "digits", "iid", 5, 42).weights.identity

    source("0", tmp_path, dry=True)
    assert not list(tmp_path.iterdir())
    plan, first = source("a", tmp_path)
    assert first == source("b", tmp_path)[1] == "hf-hub:lab/tiny@" + "a" * 40
    assert source("b", tmp_path / "other")[1] != first
    jobs = fakes.finish(Output(plan, "table1")).jobs.values()
    bundle.export(jobs, tmp_path, tmp_path / "bundle")
    bundle.take_in(tmp_path / "bundle", tmp_path / "laptop")
    assert source("b", tmp_path / "laptop")[1] == first
