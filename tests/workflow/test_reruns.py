"""What Snakemake would run again after each kind of change."""

import os
import re
import shutil
import time

import pytest
import torch
import yaml

from fedduet.backbone.fetch import save
from fedduet.backbone.pretrain import PREPROCESS
from fedduet.check import stand_ins
from fedduet.check.world import ARCHITECTURE, tiny_model
from fedduet.core.job import with_inputs
from fedduet.paper.output import Output
from fedduet.pipeline.plan import Plan
from tests import fakes
from tests.project import copy_project, edit, snakemake, trained

pytestmark = pytest.mark.process

METHODS = ["fed_ewc", "fedavg", "fedduet", "fedprox", "local_only", "zeroshot"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_folder):
    """Made-up results for Table 1. Dry runs read none of them but the records."""
    project = copy_project(tmp_path_factory.mktemp("finished"))
    stand_ins.cifar100(project / "data", train=1, test=1)
    shutil.copytree(tiny_folder, project / "model")
    config = {"preset": "quick", "verify": False, "methods": METHODS, "partitions": "iid"}
    paths = {"backbone": f"local-dir:{project}/model", "archives": project / "data"}
    order = fakes.finish(Output(Plan(config | paths, project / "results"), "table1"))
    for job in with_inputs(order.jobs.values()):
        job.output(project / "results").parent.mkdir(parents=True, exist_ok=True)
        job.output(project / "results").touch()
    config |= {"backbone": "local-dir:model", "archives": "data"}
    (project / "config.yaml").write_text(yaml.dump(config))
    assert not trained(snakemake(project))
    return project


@pytest.fixture
def project(finished, tmp_path):
    """Elsewhere, and without .snakemake."""
    return shutil.copytree(finished, tmp_path / "copy", ignore=shutil.ignore_patterns(".snakemake"))


def due(project, *arguments):
    """The methods to train, and the other rules to run."""
    output = snakemake(project, "-n", *arguments)
    return trained(output), set(re.findall(r"(?m)^(?:local)?rule (\w+):", output)) - {"train"}


def test_an_edit_repeats_a_method_and_those_built_on_it_until_it_is_undone(project):
    edit(fedavg := project / "fedduet/methods/fedavg.py", "a bad photo", "a good photo")
    edit(fedprox := project / "fedduet/methods/fedprox.py", "settings.mu *", "settings.mu / 2 *")
    assert due(project) == (["fed_ewc", "fedavg", "fedprox"], {"table1"})
    edit(fedavg, "a good photo", "a bad photo")
    assert due(project)[0] == ["fedprox"]
    edit(fedprox, "settings.mu / 2 *", "settings.mu *")
    assert due(project)[0] == []


def test_an_edit_to_a_table_a_plot_or_a_metric_trains_nothing(project):
    assert due(project) == ([], set())
    for name in (
        "paper/layout",
        "paper/figures/curves",
        "evaluation/metrics",
        "pipeline/cost/work",
        "pipeline/status",
    ):
        with (project / f"fedduet/{name}.py").open("a") as file:
            file.write("EDITED = True\n")
    assert due(project) == ([], {"table1"})


def test_an_edit_to_the_partitioner_repeats_the_runs_but_not_their_other_inputs(project):
    edit(project / "fedduet/data/partition.py", '"partition", task', '"shards", task')
    assert due(project) == (METHODS, {"partition", "table1"})


def test_comments_docstrings_touch_and_a_new_method_train_nothing(project):
    edit(project / "fedduet/federation/loop.py", "The one task", "The only task")
    edit(project / "fedduet/methods/fedavg.py", "\nWORDS =", "\n# The template.\n\nWORDS  =")
    shutil.copy(project / "fedduet/methods/fedprox.py", project / "fedduet/methods/mine.py")
    for pattern in ("fedduet/**/*.py", "*.yaml", "data/*", "model/*", "results/store/**/*"):
        for path in project.glob(pattern):
            os.utime(path)
    methods, rules = due(project)
    assert (methods, rules - {"table1"}) == ([], set())


def test_a_new_seed_adds_only_its_runs(project):
    output = snakemake(project, "-n", "--config", "seeds=[42,7]")
    assert re.findall(r"output: results/runs/\w+/\w+_seed(\d+)", output) == ["7"] * len(METHODS)


def test_a_setting_repeats_only_the_runs_that_read_it(project):
    # Nested values arrive as strings; the second is the value already in force.
    settings = "settings={fedprox: {mu: 3e-2}, Fed-Duet: {lr: 1e-3}}"
    assert due(project, "--config", settings) == (["fedprox"], {"table1"})


def test_other_weights_at_the_same_path_repeat_their_runs(project):
    model, weights = tiny_model(), project / "model" / "open_clip_model.safetensors"
    before, model.logit_scale.data = weights.stat(), torch.tensor(1.0)
    save(project / "model", model, ARCHITECTURE, PREPROCESS)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert due(project) == (METHODS, {"backbone", "anchors", "features", "table1"})


def test_other_data_at_the_same_path_repeats_its_runs(project):
    stand_ins.cifar100(project / "data", train=2, test=1)
    assert due(project) == (METHODS, {"prepare", "partition", "features", "table1"})


def test_a_removed_run_is_trained_again(project):
    shutil.rmtree(project / "results/runs/fedprox")
    assert due(project) == (["fedprox"], {"table1"})


def test_a_dry_run_under_a_read_only_home_links_no_store_and_reads_042_as_42(tmp_path):
    project = copy_project(tmp_path / "project")
    (tmp_path / "not a folder").touch()
    (project / "config.yaml").write_text(f"seeds: [042]\nmethods: zeroshot\nstore: {tmp_path}/far")
    assert "_seed42/" in snakemake(project, "-n", XDG_CACHE_HOME=str(tmp_path / "not a folder"))
    assert not (project / "results").exists()
    assert not (tmp_path / "far").exists()


def test_a_record_from_a_node_with_a_fast_clock_reaches_the_table(project):
    (path,) = project.glob("results/runs/fedprox/*/*/record.json")
    os.utime(path, (time.time() + 600,) * 2)
    output = snakemake(project)
    assert (trained(output), "localrule table1" in output) == ([], True)
