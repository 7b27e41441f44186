"""`fedduet keep`, and the reasons given for runs that repeat. Each call starts tiny runs."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import yaml

from fedduet.keep.command import shipped_units, unlisted
from fedduet.keep.versions import first_difference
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


def test_the_shipped_ledger_lists_the_code_as_it_is():
    assert not list(unlisted(shipped_units())), "Run `fedduet keep`."


@pytest.mark.parametrize(
    ("now", "found"),
    [
        ({"|w": [1.00001, -2.0], "|n": [3], "|new": [0]}, None),
        ({"|w": [1.001, -2.0], "|n": [3]}, "w differs by up to 0.001"),
        ({"|w": [np.nan, -2.0], "|n": [3]}, "w differs by up to nan"),
        ({"|w": [1.0, -2.0], "|n": [4]}, "n differs"),
        ({"|w": [1.0], "|n": [3]}, "w has the shape (1,), not (2,)"),
        ({"|w": [1.0, -2.0]}, "n is gone"),
        ({"x|error": "Oh"}, "a tiny run of the present code ends in an error (x): Oh"),
    ],
)
def test_only_rounding_counts_as_the_same(now, found):
    before = {"|w": np.array([1.0, -2.0]), "|n": np.array([3])}
    assert first_difference(before, {name: np.array(v) for name, v in now.items()}) == found


@pytest.mark.keep
def test_a_harmless_edit_is_kept_and_a_real_one_repeats_its_runs(tmp_path, tiny_folder):
    project = copy_project(tmp_path)
    for path in project.glob("fedduet/methods/*.py"):  # each would add its tiny runs
        if path.stem[0] != "_" and path.stem not in ("fedavg", "fedprox", "zeroshot"):
            path.unlink()
    shutil.rmtree(project / "fedduet/methods/powder")
    (project / "mine.py").write_text(OWN)
    (project / "wording.py").write_text('WORDS = "a picture of"\n')
    config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 1, "test_per_class": 1}
    config |= {"methods": ["fedprox", "zeroshot", "mine"], "own_methods": "mine.py"}
    config |= {"partitions": "iid", "tasks": 2, "rounds": 1}
    (project / "config.yaml").write_text(yaml.dump(config))
    for command in ("init", "add fedduet", "-c user.name=test -c user.email= commit -m All"):
        subprocess.run(["git", *command.split()], cwd=project, check=True, capture_output=True)
    snakemake(project)

    with (project / "fedduet/federation/loop.py").open("a") as file:
        file.write("def unused(): ...\n")
    output = snakemake(project, "-n")
    assert trained(output) == ["fedprox", "mine", "zeroshot"]
    assert "3 runs repeat: fedduet/federation/loop.py changed" in output
    assert "out of date for library" in call(project, "fedduet", "keep", "--check", succeeds=False)
    call(project, "fedduet", "keep")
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
def test_the_check_refutes_a_ledger_that_was_edited_by_hand(tmp_path):
    project = copy_project(tmp_path)
    (ledger,) = project.glob("fedduet/**/identities.json")
    content = json.loads(ledger.read_text())
    for entry in content["units"].values():
        entry["identity"] = entry["fingerprint"]
    ledger.write_text(json.dumps(content))
    for command in ("init", "add fedduet", "-c user.name=test -c user.email= commit -m All"):
        subprocess.run(["git", *command.split()], cwd=project, check=True, capture_output=True)

    edit(project / "fedduet/methods/zeroshot.py", "template(classes)", 'template(classes, "the")')
    call(project, "fedduet", "keep", "--accept-changes")
    forged = json.loads(ledger.read_text())
    forged["units"]["methods.zeroshot"]["identity"] = content["units"]["methods.zeroshot"][
        "identity"
    ]
    assert forged != json.loads(ledger.read_text())
    ledger.write_text(json.dumps(forged))
    output = call(project, "fedduet", "keep", "--check", succeeds=False)
    assert "tiny runs refute:\n  methods.zeroshot: client 0's logits after task 1" in output
