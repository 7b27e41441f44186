"""The guides, followed word for word in a copy of the project whose backbone is tiny."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from fedduet.core.source_code import ROOT
from fedduet.federation.record import Record
from fedduet.paper.output import Output
from fedduet.pipeline.plan import Plan
from tests import fakes
from tests.project import TABLE, copy_project, edit, snakemake, store_backbone, trained, values

pytestmark = pytest.mark.process


@pytest.fixture
def project(tmp_path, tiny_folder):
    config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 4, "test_per_class": 1}
    (copy_project(tmp_path) / "config.yaml").write_text(yaml.dump(config | {"rounds": 1}))
    (tmp_path / "run").write_text('#!/bin/sh\nexec "$@"\n')  # the packages are installed already
    (tmp_path / "run").chmod(0o755)
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    store_backbone(tmp_path, tiny_folder)
    return tmp_path


def follow(project, guide, replaced=None):
    """Returns what the commands printed."""
    text, printed = (ROOT / "docs" / guide).read_text(), ""
    for old, new in (replaced or {}).items():
        text = text.replace(old, new)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for before, kind, block in re.findall(r"([^\n]*)\n\n```(\w+)\n(.*?)```", text, re.DOTALL):
        if named := re.search(r"(?:Save this as|Add this to) `(.*)`:$", before):
            with (project / named[1]).open("a") as file:
                file.write(block)
        elif kind == "text":
            for seed, name in enumerate(block.splitlines()):
                (project / name).parent.mkdir(parents=True, exist_ok=True)
                noise = np.random.default_rng(seed).integers(256, size=(30, 40, 3), dtype=np.uint8)
                Image.fromarray(noise).save(project / name)
        else:
            assert kind == "sh"
            done = subprocess.run(
                ["bash", "-ec", block],
                cwd=project,
                env=os.environ | {"PATH": path, "PYTHONPATH": str(project)},
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
            printed += done.stdout + done.stderr
    return printed


def test_adding_a_method(project):
    with (project / "config.yaml").open("a") as file:
        file.write("partitions: iid\n")
    config = yaml.safe_load((project / "config.yaml").read_text())
    fakes.finish(Output(Plan(config, project / "results"), "table1"))

    printed = follow(project, "adding-a-method.md")
    assert trained(printed) == ["promptfl", "prototypes"]
    assert [int(n) >= 9 for n in re.findall(r"(\d+) passed", printed)] == [True, True]
    assert "PromptFL &" in (project / TABLE).read_text()
    assert len(values(project)) == 2 * 19
    edit(project / "prototypes.py", "= 0.05", "= 0.5")
    edit(project / "examples/promptfl.py", "Departure", "A departure")
    assert trained(snakemake(project, "-n")) == ["prototypes"]


def test_own_data(project):
    edit(project / "workflow/presets/demo.yaml", "[iid, beta0.1]", "[iid]")
    assert trained(follow(project, "own-data.md")) == ["fedclip"] * 2 + ["zeroshot"] * 2
    assert {partition for _, partition, _ in values(project)} == {"sites"}
    table = (project / TABLE).read_text()
    assert "survey: 4 training and 4 test images, sampled at random. Clients: 2;" in table
    assert "Own sites" in table


def test_an_own_experiment(project, pdflatex):
    assert trained(follow(project, "own-experiments.md")) == ["fedclip"] * 2
    table = (project / "results" / "clip_rate.tex").read_text()
    assert "300 training and 100 validation images" in table
    assert "FedCLIP, lr=1e-2 &" in table
    records = map(Record.read, project.glob("results/runs/*/*/*/record.json"))
    assert {record.run["settings"]["lr"] for record in records} == {1e-4, 1e-2}
    subprocess.run([*pdflatex, "results/clip_rate.tex"], cwd=project, check=True)


def test_one_run_and_python(project):
    # The script reads no config.yaml, so the preset itself is made tiny.
    (project / "config.yaml").rename(preset := project / "workflow/presets/demo.yaml")
    preset.write_text(preset.read_text() + "datasets: [digits]\n")
    printed = follow(project, "python.md")
    assert printed.count("task 2 of 2, accuracy") == 1  # the script finds the command's run
    assert len(list(project.glob("results/models/*/*/*/client*.npz"))) == 5
    assert re.search(r"^docs/results.png \S+ [01]\.\d+$", printed, re.MULTILINE)


def test_the_tutorial(tmp_path, tiny_folder, pdflatex):
    """In an empty folder, but for a preset that makes the demo tiny."""
    tiny = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 4, "test_per_class": 1}
    tiny |= {"datasets": ["digits"], "tasks": [2], "rounds": 1, "seeds": [42], "threads": 1}
    shrink = f"echo '{json.dumps(tiny)}' > workflow/presets/demo.yaml"
    printed = follow(tmp_path, "tutorial.md", {"fedduet init .": f"fedduet init .; {shrink}"})
    assert "lora: " in printed
    assert r"\textbf{LoRA (ours)}" in (tmp_path / "results/main.tex").read_text()
    subprocess.run([*pdflatex, "results/main.tex"], cwd=tmp_path, check=True)
    assert (tmp_path / "results/clients.pdf").exists()
    assert "Imported runs: 3 of 3" in (tmp_path / TABLE).read_text()


def test_scenarios(project):
    with (project / "config.yaml").open("a") as file:
        file.write("settings: {moafcl: {gate_epochs: 1}}\n")
    follow(project, "scenarios.md", {"tasks: 10": "tasks: 2", "classes2": "classes10"})
    table = (project / "results/schedules.tex").read_text()
    assert table.count("schedule=") == 4
    assert table.index("pFedMoAP &") < table.index("FedCLIP (joint) &")
    assert "Clients: 10;" in table
    assert (project / "results/traffic.csv").read_text().count("traffic_mb") == 5
    assert (project / "results/traffic.pdf").exists()
