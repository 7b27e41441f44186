"""Time and memory from counted work."""

import re

import pytest

from benchmarks import counting, operators
from fedduet.cli import main
from fedduet.core.source_code import ROOT
from fedduet.federation.record import Record
from fedduet.paper.output import Output
from fedduet.pipeline.cost import counts, estimate, work
from fedduet.pipeline.cost.forecast import Forecast
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import method_names
from fedduet.runs.bundle import RUNS
from fedduet.runs.jobs import Run


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    return Plan({"preset": "paper"}, tmp_path_factory.mktemp("results"))


def test_every_method_is_counted_and_its_cost_passes_through_its_points():
    assert set(method_names()) < set(counts.rows())
    for (task, classes), point in zip(counts.POINTS, counts.rows()["fedknow"], strict=True):
        step = counts.cost("fedknow", task, classes, (task + 1) * classes).step
        assert step == pytest.approx(point["step"], rel=0.01)


def test_the_shipped_count_of_calls_is_that_of_the_code():
    found = counting.count("pfedmoap", operators.settings_of("pfedmoap") | {"rounds": 1}, 1, 10)
    assert found["step"][0] == pytest.approx(counts.rows()["pfedmoap"][0]["step"][0], rel=0.02)


def test_a_step_takes_the_longer_of_the_hosts_and_the_cards_time(paper, monkeypatch):
    nothing = counts.Count(0, 0, 0, 0)
    step = counts.Count(calls=1200, half=4e11, single=1e11, moved=2e9)  # 30 ms, and 5 + 2.5 + 2.5
    cost = counts.Cost(step, nothing, nothing, memory=5e9, upload=1e8)
    monkeypatch.setattr(estimate, "_costs", lambda run: (cost,) * 5)
    run = paper.run("fedavg", "cifar100", "iid", 5, 0)
    assert work.work(run) == (500_000, 50_000, 250, 25, 5, 30_000)
    seconds = estimate.seconds(run)
    assert seconds == pytest.approx((30 + 937.5 + 50, 312.5))  # 31,250 steps, and 250 uploads
    assert (seconds.among(3), seconds.among(4)) == pytest.approx((1017.5, 1250))
    assert estimate.minutes(run, among=4) == 5 + 42
    shared = [estimate.sharing(run, card_mb=size) for size in (0, 8000, 16_000, 80_000)]
    assert shared == [1, 1, 2, 4]
    assert (estimate.sharing(run, 6, 8000), estimate.sharing(run.partition, 6)) == (6, 1)


def test_more_work_asks_for_more(paper):
    def minutes(method, dataset="cifar100", tasks=5):
        return estimate.minutes(paper.run(method, dataset, "iid", tasks, 1))

    assert minutes("fedknow", tasks=10) > minutes("fedknow") > 2 * minutes("moafcl")
    assert minutes("fedduet", "domainnet", 6) > 5 * minutes("fedduet")
    assert minutes("fedduet:released") > minutes("fedduet")
    runs = [paper.run(method, "cifar100", "iid", 5, 1) for method in ("fed_ewc", "fedduet")]
    assert estimate.megabytes(runs[0]) > estimate.megabytes(runs[1])
    assert work.images(paper.varied({"validation": 0.25}).data("cifar100")) == (37_500, 12_500)


def test_a_method_of_ones_own_counts_as_one_that_is_built_like_it(tmp_path):
    plan = Plan({"preset": "paper", "own_methods": ROOT / "examples" / "lora.py"}, tmp_path)
    own, like = (plan.run(method, "cifar100", "iid", 5, 1) for method in ("lora", "fed_lwf"))
    assert estimate.seconds(own).busy == pytest.approx(estimate.seconds(like).busy, rel=0.2)


def test_no_measured_run_outlasted_its_request_for_a_cpu():
    records = [Record.read(path) for path in (ROOT / "measured").glob(RUNS)]
    assert records
    for record in records:
        asked = estimate.minutes(Run.from_record(record.run), on_cpu=True)
        assert sum(record.seconds.values()) < 60 * asked, record.key


def test_without_a_gpu_plan_and_status_give_a_marked_estimate(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    words = ["table1", f"--results={tmp_path}", "--config", "preset=paper", "methods=fedavg"]
    main(["plan", *words])
    output = capsys.readouterr().out
    alone, shared = map(float, re.search(r"fedavg, 36 runs +(\S+) +(\S+)", output).groups())
    assert alone >= shared > 0
    assert "This is an estimate" in output
    main(["status", *words])
    assert f"an estimated {alone:.1f} hours" in capsys.readouterr().out


def test_the_manual_gives_the_hours_that_plan_prints(paper):
    hours = Forecast(list(Output(paper, "table1").jobs.values()), paper.results).hours()
    alone, shared = (sum(column) for column in zip(*hours.values(), strict=True))
    page = (ROOT / "docs" / "performance.md").read_text("utf-8")
    assert f"| all of Table 1 | | | | {alone:.0f} | {shared:.0f} |" in page
