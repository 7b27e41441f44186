"""Snakemake and the command line, in copies of the project."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from itertools import pairwise

import pytest
import yaml

from fedduet.check import stand_ins
from fedduet.cli import main
from fedduet.core.source_code import ROOT
from fedduet.data.store import Store
from fedduet.pipeline.job_files import write_job
from fedduet.pipeline.plan import Plan
from tests.project import TABLE, call, copy_project, edit, snakemake, trained, values

pytestmark = pytest.mark.process
PLANNED = """
from pathlib import Path

from fedduet.pipeline.job_files import write_job
from fedduet.pipeline.plan import Plan

write_job(Plan({}).data("digits"), Path("job.json"))
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory, tiny_folder):
    """A project whose table has been built, from inputs with awkward paths."""
    inputs = tmp_path_factory.mktemp("inputs") / "R&D's {data} $HOME"
    stand_ins.cifar100(inputs, train=2, test=1)
    project = copy_project(tmp_path_factory.mktemp("my project") / "{braces}")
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


def test_a_second_call_does_nothing(built):
    output = snakemake(built)
    assert "preset quick" in output
    assert "Nothing to be done" in output
    assert len(values(built)) == 6


def test_a_job_has_no_more_threads_than_the_cores_and_a_share_of_a_gpu(project):
    edit(
        project / "fedduet/pipeline/worker.py",
        "ensure(job, results, compute._replace",
        "print(compute, place, among); ensure(job, results, compute._replace",
    )
    shutil.rmtree(project / "results/runs/zeroshot")
    options = ("--cores", "1", "--config", "threads=8", "device=auto", "methods=zeroshot")
    output = snakemake(project, *options, "runs_per_gpu=3", CUDA_VISIBLE_DEVICES="8,9")
    assert re.search(r"Provided resources: gpu_share=\D*2000.*mem_mb=", output)
    assert "gpu_share=333" in output
    assert "on CPU, 1 threads" in output
    assert "device='auto', threads=1, compile=False, gpu=0, track=()) 0 3" in output


def test_a_job_asks_for_more_time_without_a_gpu(project):
    def asked(device):
        output = snakemake(
            project, "-n", "--config", "methods=fedavg", f"device={device}", CUDA_VISIBLE_DEVICES=""
        )
        (minutes,) = re.findall(r"runtime=(\d+)", output)
        return int(minutes)

    assert asked("auto") == asked("cpu") > 10 * asked("cuda")  # this machine shows no GPU


def test_a_cut_record_is_named_kept_and_made_again(project):
    before = values(project)
    (path,) = project.glob("results/runs/zeroshot/*/*/record.json")
    path.write_bytes(cut := path.read_bytes()[:500])
    untouched = {p: p.read_bytes() for p in project.glob("results/**/*") if p.is_file()}
    assert "is damaged, so its job will run again" in snakemake(
        project, "-n", "--config", "seeds=42,1"
    )
    assert {p: p.read_bytes() for p in project.glob("results/**/*") if p.is_file()} == untouched
    output = snakemake(project)
    assert f"{path.relative_to(project)} is damaged" in output
    assert (trained(output), values(project)) == (["zeroshot"], before)
    assert path.with_name("record.json.damaged").read_bytes() == cut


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


def test_make_fetches_no_archive_for_images_that_are_prepared(tmp_path, monkeypatch):
    prepared = Plan({"datasets": "cifar100"}, tmp_path / "results").data("cifar100")
    prepared.output(tmp_path / "results").parent.mkdir(parents=True)
    prepared.output(tmp_path / "results").touch()
    asked = []
    monkeypatch.setattr("fedduet.cli.commands.work", lambda job, *_, **__: asked.append(type(job)))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):  # since nothing is really built
        main(["make", "table7", "--config", "datasets=cifar100"])
    assert [kind.__name__ for kind in asked] == ["Sizes"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("methods=[fedprx]", "Did you mean 'fedprox'"),
        ("tasks=101", "tasks: cannot make 101 tasks from 100 classes"),
        ("backbone=ViT-B-16:openai", "backbone: ViT-B-16 has the wrong activation"),
    ],
)
def test_a_bad_configuration_stops_before_any_job(project, setting, message):
    output = snakemake(project, "--config", setting, succeeds=False)
    assert message in output
    assert "Traceback" not in output
    assert "rule " not in output


def test_a_configuration_as_people_save_it_means_the_same_runs(project, tiny_folder):
    config = json.loads((project / "config.yaml").read_text())
    lines = [
        "preset: Quick",
        f"backbone: local-dir:~/{tiny_folder.name}",
        f"archives: {config['archives']}",
        "verify: no",
        "methods: [FedCLIP, Fed-Duet, ZEROSHOT]",
        "datasets: CIFAR-100",
        "partitions: β=0.10",
        "tasks: 2",
        "rounds: '2'",
        "settings:",
        "  Fed-Duet: {semantic_lr: 3e-4, optimiser: Adam}",
        "  fedprox:",
    ]
    (project / "config.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    home = {"HOME": str(tiny_folder.parent)}
    assert trained(snakemake(project, "-n", **home)) == []
    assert "3 runs: 3 finished" in call(project, "fedduet", "status", "table1", **home)


def test_the_slurm_profile_means_the_paper_preset(tmp_path):
    profile = ("--profile", "workflow/profiles/slurm")
    output = snakemake(copy_project(tmp_path), "-n", *profile, "--config", "methods=[fedduet]")
    assert "preset paper" in output
    assert trained(output) == ["fedduet"] * 36


def test_the_conda_environment_has_the_pinned_packages():
    conda = yaml.safe_load((ROOT / "envs" / "environment.yaml").read_text())
    assert conda["dependencies"][-1]["pip"] == (ROOT / "envs/requirements.txt").read_text().split()


def test_the_report_part_way_starts_no_run(project):
    before = sorted(project.glob("results/runs/*/*/*"))
    (project / "torch.py").write_text("raise SystemExit('torch was imported')")
    subprocess.run([sys.executable, "-m", "fedduet", "report"], cwd=project, check=True)
    page = (project / "results" / "partial.html").read_text()
    assert re.search(r"3 of its \d+ runs have finished", page)
    assert 'class="missing">not run<' in page
    assert sorted(project.glob("results/runs/*/*/*")) == before
    assert not (project / "results" / "report.html").exists()


def test_without_pdflatex_the_pdf_alone_is_left_out(tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    for tool in ("bash", "which"):
        (tools / tool).symlink_to(shutil.which(tool))
    output = snakemake(copy_project(tmp_path), "-n", targets=(), PATH=str(tools))
    assert "paper.pdf is left out" in output
    assert "results/report.html" in output
    assert "results/paper.pdf" not in output


@pytest.mark.parametrize("when", ["queued", "importing"])
def test_a_job_whose_code_changed_after_planning_is_refused(project, when):
    source = project / "fedduet/data/sources/digits.py"
    if when == "importing":  # a module that the job imports stands in for the user's editor
        change = f"open({str(source)!r}, 'a').write('EDITED = 1')"
        (project / "fedduet/data/prepare.py").write_text(change)
    (project / "planned.py").write_text(PLANNED)
    call(project, "planned")
    if when == "queued":
        edit(source, '"train": 100', '"train": 99')
    output = call(project, "fedduet", "build", "job.json", succeeds=False)
    assert "has changed since this work was planned" in output
    assert not list(project.glob("results/store/images/digits/*/manifest.json"))


def test_a_runs_path_that_no_call_has_planned_is_refused(project):
    (path,) = project.glob("results/runs/fedclip/*/*/record.json")
    path.unlink()
    target = (path.relative_to(project),)
    output = snakemake(project, "--config", "rounds=3", targets=target, succeeds=False)
    assert "has been planned. Name a table or figure" in output
    assert not path.exists()


def test_methods_lists_the_default_settings(capsys):
    main(["methods", "fedprox"])
    assert "  mu: 0.01\n" in capsys.readouterr().out


def test_snakemake_shows_the_pipeline_and_reports_on_it(built, tmp_path):
    fresh = copy_project(tmp_path)
    graph = snakemake(fresh, "--rulegraph", "--config", "preset=paper", "methods=fedduet")
    rules = dict(re.findall(r'(\d+)\[label = "(\w+)"', graph))
    edges = {(rules[a], rules[b]) for a, b in re.findall(r"(\d+) -> (\d+)", graph)}
    assert edges >= {*pairwise(["download", "prepare", "partition", "train", "table1"])}
    assert edges >= {*pairwise(["backbone", "anchors", "train"])}
    assert "wildcards: method=fedduet, dataset=digits, partition=iid, tasks=5, seed=42" in (
        snakemake(fresh, "-n")
    )
    assert not (fresh / "results").exists()
    assert len(list(built.glob("results/benchmarks/train/*/*.tsv"))) == 3
    snakemake(built, "--report", tmp_path / "report.zip")
    assert any(
        n.endswith("table1.csv") for n in zipfile.ZipFile(tmp_path / "report.zip").namelist()
    )


@pytest.mark.parametrize("words", [("snakemake", "-c1", TABLE), ("fedduet", "make", "table1")])
def test_a_method_that_raises_lets_the_others_finish_and_is_named(project, words):
    shutil.rmtree(project / "results/runs/zeroshot")
    edit(
        project / "fedduet/methods/fedclip.py",
        "        return snapshot(self.attention)\n\n    def train",
        "        raise KeyError('oh')\n\n    def train",
    )
    output = call(project, *words, succeeds=False)
    assert re.search(r"failed +fedclip/\S+ at 0%: 'oh'", output)
    assert list(project.glob("results/runs/zeroshot/*/*/record.json"))


def test_two_builds_of_one_job_at_once_both_succeed(tmp_path):
    job = Plan({}, tmp_path).data("digits")
    file = write_job(job, tmp_path / "job.json")
    command = [sys.executable, "-m", "fedduet", "build", file, f"--results={tmp_path}"]
    builds = [subprocess.Popen(command, cwd=ROOT) for _ in range(2)]
    assert [build.wait() for build in builds] == [0, 0]
    assert len(Store(job.output(tmp_path))) == 2600


def test_snakemake_refuses_a_key_written_twice(project):
    (project / "more.yaml").write_text("rounds: 1\nrounds: 2\n")
    output = snakemake(project, "-n", "--configfile", "more.yaml", succeeds=False)
    assert "more.yaml: the key rounds is written twice" in output
