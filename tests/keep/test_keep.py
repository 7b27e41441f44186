"""`fedduet keep`, and the reasons given for runs that repeat. Each call starts tiny runs."""

import shutil

import pytest
import yaml

from fedduet.check.stored import Reference
from fedduet.core.source_code import ROOT
from tests.project import call, copy_project, edit, snakemake, trained

OWN = """
from fedduet.federation.settings import About
from fedduet.methods.zeroshot import Settings, ZeroShot
from wording import WORDS

ABOUT = About("Mine", features=True)


class METHOD(ZeroShot):
    def predictor(self, client, message, classes):
        text = self.template(classes, WORDS)
        return lambda batch: self.compare(batch.frozen("image"), text)
"""


ONE_CASE = """
all_cases = method_cases

def method_cases(declaration):
    return {"defaults": all_cases(declaration)["defaults"]}
"""


def use_one_case_for_each_method(project):
    """test_references.py runs the others."""
    with (project / "fedduet/check/cases.py").open("a") as file:
        file.write(ONE_CASE)
    for path in project.glob("fedduet/check/values/methods.*.json"):
        reference = Reference.read(path)
        reference._replace(cases={"defaults": reference.cases["defaults"]}).write(path)


@pytest.mark.keep
def test_a_harmless_edit_is_kept_and_a_real_one_repeats_its_runs(tmp_path, tiny_folder):
    project = copy_project(tmp_path)
    for path in project.glob("fedduet/methods/*.py"):  # each would add its tiny runs
        if path.stem[0] != "_" and path.stem not in ("fedavg", "fedprox", "zeroshot"):
            path.unlink()
    for name in ("powder", "fedknow"):
        shutil.rmtree(project / "fedduet/methods" / name)
    use_one_case_for_each_method(project)
    demo = project / "workflow/presets/demo.yaml"
    demo.write_text(demo.read_text().partition("settings:")[0])  # which name those methods
    (project / "mine.py").write_text(OWN)
    (project / "wording.py").write_text('WORDS = "a picture of"\n')
    config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 1, "test_per_class": 1}
    config |= {"methods": ["fedprox", "zeroshot", "mine"], "own_methods": "mine.py"}
    config |= {"partitions": "iid", "tasks": 2, "rounds": 1}
    (project / "config.yaml").write_text(yaml.dump(config))
    call(project, "fedduet", "make", "table1")

    with (project / "fedduet/federation/loop.py").open("a") as file:
        file.write("def unused(): ...\n")
    output = snakemake(project, "-n")
    assert trained(output) == ["fedprox", "mine", "zeroshot"]
    assert "3 runs repeat: fedduet/federation/loop.py changed" in output
    assert "library: it has been edited" in call(
        project, "fedduet", "keep", "--check", succeeds=False
    )
    output = call(project, "fedduet", "keep")
    assert "Edited:\n  fedduet/federation/loop.py\nRuns that are carried over: 3" in output
    assert "This rests on your word" in output
    assert trained(snakemake(project, "-n")) == []

    edit(project / "wording.py", '"a picture of"', '"a picture" + " of"')
    edit(project / "fedduet/methods/fedprox.py", "self.settings.mu *", "2 * self.settings.mu *")
    output = call(project, "fedduet", "keep", succeeds=False)
    assert "changed methods.fedprox: " in output
    assert "kept    methods.mine" in output
    output = snakemake(project, "-n")
    assert trained(output) == ["fedprox"]
    assert [line for line in output.splitlines() if " repeat" in line] == [
        "fedduet: 1 run repeats: fedduet/methods/fedprox.py changed"
    ]

    edit(project / "fedduet/methods/fedprox.py", "2 * self.settings.mu *", "self.settings.mu *")
    edit(project / "wording.py", "picture", "sketch")
    assert "changed methods.mine: " in call(project, "fedduet", "keep", succeeds=False)
    assert "1 run repeats: wording.py changed" in snakemake(project, "-n")


@pytest.mark.keep
def test_a_method_without_a_reference_is_carried_over_only_on_trust(tmp_path, tiny_folder):
    (tmp_path / "mine.py").write_text(OWN)
    (tmp_path / "wording.py").write_text('WORDS = "a picture of"\n')
    config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 1, "test_per_class": 1}
    config |= {"methods": "mine", "own_methods": "mine.py", "partitions": "iid", "tasks": 2}
    (tmp_path / "config.yaml").write_text(yaml.dump(config))

    def fedduet(*words, **options):
        return call(tmp_path, "fedduet", *words, PYTHONPATH=str(ROOT), **options)

    fedduet("make", "table1")
    shutil.rmtree(tmp_path / "results" / "references")  # as the runs of an earlier release are
    edit(tmp_path / "wording.py", '"a picture of"', '"a picture" + " of"')
    assert "0 finished" in fedduet("status", "table1")
    assert "Did you mean 'mine'" in fedduet("keep", "--trust", "mien", succeeds=False)
    assert "Runs that are carried over: 1" in fedduet("keep", "--trust", "mine")
    assert "1 finished" in fedduet("status", "table1")
