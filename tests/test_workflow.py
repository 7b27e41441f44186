"""Snakemake and the command line, in copies of the project."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from fedduet.cli import main
from fedduet.handover import as_json
from fedduet.plan import Plan
from fedduet.source_code import ROOT
from tests import archives

TABLE = "results/table1.tex"


def copy_project(folder):
    for name in ("fedduet", "workflow", "profiles"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("Snakefile", "config.yaml"):
        shutil.copy(ROOT / name, folder)
    return folder


def snakemake(project, *arguments, succeeds=True, targets=(TABLE,), path=None):
    done = subprocess.run(
        [sys.executable, "-m", "snakemake", "--cores", "all", *targets, *arguments],
        cwd=project,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | ({"PATH": path} if path else {}),
    )
    assert (done.returncode == 0) == succeeds, done.stdout[-4000:]
    return done.stdout


def trained(output):
    return sorted(re.findall(r"output: results/runs/(\w+)/", output))


def values(project):
    rows = csv.DictReader((project / "results" / "table1.csv").read_text().splitlines())
    return {(row["method"], row["partition"], row["metric"]): float(row["value"]) for row in rows}


@pytest.fixture(scope="module")
def built(tmp_path_factory, tiny_folder):
    """A project whose table has been built, from inputs with awkward paths."""
    inputs = tmp_path_factory.mktemp("inputs") / "R&D's {data} $HOME"
    archives.cifar100(inputs, train=2, test=1)
    project = copy_project(tmp_path_factory.mktemp("my project"))
    config = {
        "preset": "quick",
        "backbone": f"local-dir:{tiny_folder}",
        "archives": str(inputs),
        "verify": False,
        "methods": ["fedclip", "fedduet", "zeroshot"],
        "partitions": ["beta0.1"],
        "tasks": [2],
        "rounds": 2,
        "device": "cpu",
        "threads": 1,
    }
    (project / "config.yaml").write_text(json.dumps(config))
    assert trained(snakemake(project)) == ["fedclip", "fedduet", "zeroshot"]
    return project


@pytest.fixture
def project(built, tmp_path):
    return shutil.copytree(built, tmp_path / "copy", ignore=shutil.ignore_patterns(".snakemake"))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_second_call_does_nothing(built):
    output = snakemake(built)
    assert "preset quick" in output
    assert "Nothing to be done" in output
    assert len(values(built)) == 6


def test_an_edit_to_a_method_repeats_its_runs_alone_and_a_comment_nothing(project):
    edit(project / "fedduet/federation/loop.py", "The one task", "The only task")
    edit(project / "fedduet/methods/fedclip.py", "a picture of a", "a drawing of a")
    assert trained(snakemake(project, "-n")) == ["fedclip"]


def test_an_edit_to_a_metric_rewrites_the_table_without_torch(project):
    before = values(project)
    edit(project / "fedduet/paper/measures.py", "steps[-1])", "steps[-1] + 1)")
    shutil.rmtree(project / "results" / "store")
    (project / "torch.py").write_text("raise SystemExit('torch was imported')")
    assert trained(snakemake(project)) == []
    where = ("zeroshot", "beta0.1", "last_acc")
    assert values(project)[where] == pytest.approx(before[where] + 1)


def test_the_table_follows_the_configuration_there_and_back(project):
    before = (project / TABLE).read_text()
    assert trained(snakemake(project, "--config", "methods=[fedclip]")) == []
    assert len(values(project)) == 2
    assert trained(snakemake(project)) == []
    assert (project / TABLE).read_text() == before


def test_the_command_line_builds_the_same_table_without_snakemake(project):
    before = (project / TABLE).read_text()
    (project / TABLE).unlink()
    shutil.rmtree(project / "results" / "runs" / "zeroshot")
    command = [sys.executable, "-m", "fedduet", "make", "table1"]
    subprocess.run(command, cwd=project, check=True)
    assert (project / TABLE).read_text() == before


def test_a_bad_configuration_stops_before_any_job(project):
    output = snakemake(project, "--config", "methods=[fedprx]", succeeds=False)
    assert "Did you mean 'fedprox'" in output
    assert "Traceback" not in output


def test_the_slurm_profile_means_the_paper_preset(tmp_path):
    profile = ("--profile", "workflow/profiles/slurm")
    output = snakemake(copy_project(tmp_path), "-n", *profile, "--config", "methods=[fedduet]")
    assert "preset paper" in output
    assert trained(output) == ["fedduet"] * 36


def test_the_guides_method_becomes_a_row_and_passes_the_suite(project):
    guide = (ROOT / "docs" / "adding-a-method.md").read_text()
    (project / "fedduet/methods/prototypes.py").write_text(
        re.search(r"(?s)```python\n(.*?)```", guide)[1]
    )
    assert "prototypes" in trained(snakemake(project, "-n", "--config", "methods=null"))
    assert trained(snakemake(project, "--config", "methods=[prototypes,zeroshot]")) == [
        "prototypes"
    ]
    assert "Prototypes &" in (project / TABLE).read_text()
    shutil.copytree(ROOT / "tests", project / "tests")
    suite = ["pytest", "tests/methods/test_every_method.py", "-k", "prototypes"]
    subprocess.run([sys.executable, "-m", *suite], cwd=project, check=True)


def test_the_report_part_way_starts_no_run(project):
    before = sorted(project.glob("results/runs/*/*/*"))
    (project / "torch.py").write_text("raise SystemExit('torch was imported')")
    subprocess.run([sys.executable, "-m", "fedduet", "report"], cwd=project, check=True)
    page = (project / "results" / "partial.html").read_text()
    assert re.search(r"3 of \d+ runs have finished", page)
    assert "missing (0/1)" in page
    assert sorted(project.glob("results/runs/*/*/*")) == before
    assert not (project / "results" / "report.html").exists()


def test_without_pdflatex_the_pdf_alone_is_left_out(tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    (tools / "bash").symlink_to(shutil.which("bash"))
    output = snakemake(copy_project(tmp_path), "-n", targets=(), path=str(tools))
    assert "paper.pdf is left out" in output
    assert "results/report.html" in output
    assert "results/paper.pdf" not in output


def test_a_job_planned_with_other_code_is_refused(tmp_path):
    job = Plan({}, tmp_path).data("digits")
    with pytest.raises(SystemExit, match="code has changed since this work was planned"):
        main(["build", as_json(job).replace(job.key, "0" * 16), "--results", str(tmp_path)])
    assert not job.output(tmp_path).exists()


def test_methods_lists_the_default_settings(capsys):
    main(["methods", "fedprox"])
    assert "  mu: 0.01\n" in capsys.readouterr().out


@pytest.mark.demo
def test_the_demo_table(tmp_path, pdflatex):
    project = copy_project(tmp_path)
    assert len(trained(snakemake(project))) >= 30
    assert "Nothing to be done" in snakemake(project)
    table = values(project)
    for partition in ("iid", "beta0.1"):
        assert table["zeroshot", partition, "avg_acc"] > 15
        assert table["fedduet", partition, "avg_acc"] >= table["zeroshot", partition, "avg_acc"] + 5
    subprocess.run([*pdflatex, TABLE], cwd=project, check=True)


@pytest.mark.demo
def test_every_target_at_a_reduced_size(tmp_path, pdflatex):
    project = copy_project(tmp_path)
    small = ("--config", "train_per_class=2", "test_per_class=2", "partitions=iid", "tasks=2")
    small += ("methods=[fedclip,fedduet,zeroshot]",)
    snakemake(project, *small, targets=())
    assert "Nothing to be done" in snakemake(project, *small, targets=())
    names = [f"table{n}.{kind}" for n in range(1, 21) for kind in ("tex", "csv")]
    names += [f"figure{n}.{kind}" for n in range(2, 8) for kind in ("pdf", "png", "csv")]
    for name in [*names, "report.html", "comparison.csv", "claims.csv", "paper.pdf"]:
        assert (project / "results" / name).read_bytes() == (
            project / "results/demo" / name
        ).read_bytes()
    rows = list(csv.DictReader((project / "results" / "comparison.csv").read_text().splitlines()))
    assert len(rows) > 200
    assert all(row["value"] and row["comparability"] == "not comparable" for row in rows)
