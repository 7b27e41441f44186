"""`fedduet plan`, and the short runs that it times."""

import re

import pytest

from fedduet.check import stand_ins
from fedduet.cli import main
from fedduet.core.source_code import ROOT
from fedduet.paper.output import Output
from fedduet.pipeline.cost.forecast import Forecast
from fedduet.pipeline.cost.stopwatch import Pace, Stopwatch
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import declaration, method_names
from tests import fakes
from tests.project import call


def needs(results, target, **config):
    return Forecast(list(Output(Plan(config, results), target).jobs.values()), results).needs()


@pytest.mark.process
def test_the_papers_table_1_is_planned_without_torch_or_a_device(tmp_path):
    call(tmp_path, "fedduet", "methods", PYTHONPATH=str(ROOT))  # which imports them, once
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    words = ("plan", "results/table1.tex", "--no-timing", "--config", "preset=paper")
    output = " ".join(call(tmp_path, "fedduet", *words, PYTHONPATH=str(ROOT)).split())
    assert "Runs: 612 to do, of 612" in output
    assert "CIFAR-100 169 MB" in output
    assert "ViT-B-16-quickgelu:openai 600 MB" in output
    assert "features 5.1 GB" in output  # 170,000 images, and zero-shot's 20,000 test images


def test_what_is_there_already_is_not_counted(tmp_path):
    stand_ins.cifar100(tmp_path / "data", train=1, test=1)
    config = {"preset": "paper", "archives": tmp_path / "data", "verify": False}
    text = needs(tmp_path, "table1", **config)
    assert "Tiny-ImageNet" in text
    assert "CIFAR-100" not in text

    fakes.finish(Output(Plan({"methods": "zeroshot"}, tmp_path), "table1"))
    assert needs(tmp_path, "table1").startswith("Runs: 32 to do, of 34\nDownloads: none")


def test_a_runs_time_by_hand(tmp_path):
    plan = Plan({"preset": "paper"}, tmp_path)
    pace = Pace(1, 10, 100, 1000, 10_000, 0.5, common_bytes=7, private_bytes=2)
    run = plan.run("fedavg", "cifar100", "iid", 5, 0)
    assert pace.seconds(run) == 500_000 + 500_000 + 25 * (1000 + 1000) + 50_000 + 15_000
    assert pace.checkpoint_bytes(run) == 17
    # Each of Fed-Duet's clients predicts, and does so after each round of the first task too.
    more = (20 + 50) * 10_000 + 10 * 2000 * 0.5
    assert pace.seconds(plan.run("fedduet", "cifar100", "iid", 5, 0)) == pace.seconds(run) + more


@pytest.mark.parametrize("method", method_names())
def test_every_method_can_be_timed(method, tiny_folder, tmp_path):
    config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 1}
    plan = Plan(config | {"settings": {"moafcl": {"gate_epochs": 1}}}, tmp_path)
    run = plan.run(method, "digits", "iid", 10, 0)
    pace = Stopwatch([run]).pace([run])
    assert min(pace) >= 0
    assert (pace.step > 0) == ("lr" in run.settings)
    assert pace.private_bytes > 0 or not declaration(method).about.personal


def test_a_method_is_timed_on_a_frozen_backbone_after_one_that_tunes_it(tiny_folder, tmp_path):
    plan = Plan({"backbone": f"local-dir:{tiny_folder}", "train_per_class": 1}, tmp_path)
    runs = [plan.run(method, "digits", "iid", 10, 0) for method in ("fedavg", "pfedmoap")]
    watch, unfrozen = Stopwatch(runs), []
    for run in runs:
        watch.pace([run])
        unfrozen.append(any(weight.requires_grad for weight in watch.backbone.model.parameters()))
    assert unfrozen == [True, False]


def test_plan_times_the_runs_and_stores_nothing(tmp_path, capsys):
    main(["plan", "table1", f"--results={tmp_path}", "--config", "methods=fedclip"])
    output = capsys.readouterr().out
    assert re.search(r"Time on CPU.*device-hours\n  fedclip, 2 runs +\d", output)
    assert not list(tmp_path.iterdir())
