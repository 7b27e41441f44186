"""The manual leads somewhere, and its results are those in measured/."""

import csv
import re

from benchmarks import results
from fedduet.core.source_code import ROOT
from fedduet.paper.comparison import comparison_csv
from fedduet.paper.measures import Results
from fedduet.paper.output import Output
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import Methods
from fedduet.runs import bundle
from tests import fakes


def test_the_manuals_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name}: {name}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_measured_runs_match_the_codes_identity():
    assert list((ROOT / "measured").glob(bundle.RUNS))
    assert not bundle.outdated(ROOT / "measured", Methods()), "Run `fedduet keep`, or them again."


def test_the_printed_results_are_the_measured_ones():
    runs, cure = results.read_runs(ROOT / "measured"), "Run `python -m benchmarks.results`."
    for path, text in results.pages(runs).items():
        assert path.read_text("utf-8") == text, cure
    assert results.picture_key(runs).encode() in results.PICTURE.read_bytes(), cure


def test_the_measured_rows_of_table_1_are_comparable_with_the_paper_on_one_seed(tmp_path):
    bundle.take_in(ROOT / "measured", tmp_path)
    config = {"preset": "paper", "device": "cpu", "datasets": "cifar100", "seeds": 42}
    plan = Plan(config | {"methods": "zeroshot,fed_ridge,fed_moments,fedclip"}, tmp_path)
    output = Output(plan, "table1")
    cells = fakes.measured(output.sections[0], Results(tmp_path))
    rows = csv.DictReader(comparison_csv([cells]).decode().splitlines())
    beside = [(r["method"], r["comparability"], r["seeds"]) for r in rows if r["printed"]]
    assert beside == [("fedclip", "comparable", "1")] * 12
    assert "One seed (42)" in fakes.caption(output)


def test_the_readme_shows_fed_duet_beside_zero_shot_on_the_same_images():
    runs = results.headline(results.read_runs(ROOT / "measured"))
    rows = runs[runs["whole"]].groupby("study")["row"].agg(set)
    assert any({"fedduet", "zeroshot"} <= study for study in rows)


def test_a_studys_tables_by_hand(tmp_path):
    config = {"preset": "paper", "datasets": "cifar100", "partitions": "iid", "tasks": 5}
    plan = Plan(config | {"methods": "fedclip,fedduet:released", "seeds": [1, 3]}, tmp_path)
    fakes.finish(Output(plan, "table1"), lambda run: [90, 80, 70, 60, 50 + run.partition.seed])
    fakes.finish(Output(plan.varied({"stop_after_round": 1}), "table19"), lambda run: [90])
    (text,) = results.sections(results.read_runs(tmp_path))
    assert "| Fed-Duet (released code) | 70.40 / 52.00 |" in text
    assert "| *FedCLIP, as printed* | 78.21 / 70.12 |" in text
    assert re.search(r"\| Fed-Duet \(released code\) \| 1 \| [\d.]+ \(94\.66\) \|", text)
    assert "**not the paper's size**" in text


def test_all_rounds_come_from_the_longest_run(tmp_path):
    config = {"preset": "paper", "datasets": "cifar100", "methods": "fedduet", "seeds": 1}

    def table_after(rounds):
        fakes.finish(Output(Plan(config | {"stop_after_round": rounds}, tmp_path), "table19"))
        return results.round_table(results.read_runs(tmp_path))

    alone = table_after(4)
    assert re.findall(r"\| Fed-Duet \| (\d+) ", alone) == ["1", "2", "3", "4"]
    assert [table_after(rounds) for rounds in (1, 2, 3)] == [alone] * 3


def test_a_row_from_other_hardware_is_named(tmp_path):
    config = {"preset": "quick", "partitions": "iid", "methods": "zeroshot,fedclip,fed_ridge"}
    fakes.finish(Output(Plan(config, tmp_path), "table1"))
    (path,) = tmp_path.glob("runs/fed_ridge/*/*/record.json")
    fakes.rewrite(path, '"An abacus"', '"CPU, 1 threads then CPU, 2 threads"')
    expected = "An abacus, float32. On CPU, float32: Federated ridge"
    assert results.hardware(results.read_runs(tmp_path)) == expected


def test_a_row_says_whose_settings_it_has(tmp_path):
    for keys in ({}, {"rounds": 10}, {"rounds": 4}, {"rounds": 2}):
        config = {"preset": "quick", "partitions": "iid", "methods": "fedclip"}
        fakes.finish(Output(Plan(config | keys, tmp_path), "table1"))
    remarks = ["`quick` settings", "own optimiser"]
    remarks += ["own optimiser, `rounds: 2`", "own optimiser, `rounds: 4`"]
    assert sorted(results.read_runs(tmp_path)["Method"]) == [f"FedCLIP, {r}" for r in remarks]


def test_a_private_row_names_its_other_settings_too(tmp_path):
    for settings in ({"epsilon": 3}, {"epsilon": 3, "text_weight": 0}):
        config = {"preset": "quick", "partitions": "iid", "methods": "fed_moments"}
        plan = Plan(config | {"settings": {"fed_moments": settings}}, tmp_path)
        fakes.finish(Output(plan, "table1"))
    assert sorted(results.read_runs(tmp_path)["Method"]) == [
        "Federated moments, ε=3",
        "Federated moments, ε=3, `text_weight: 0`",
    ]


def test_tables_5b_and_7_build_from_the_measured_files_alone(tmp_path):
    bundle.take_in(ROOT / "measured", tmp_path)
    plan = Plan({"preset": "paper", "datasets": "cifar100,tinyimagenet", "seeds": 42}, tmp_path)
    _, sizes = fakes.measured(Output(plan, "table7").sections[0], Results(tmp_path))
    assert list(sizes["value"]) == [100, 50_000, 10_000, 60_000, 200, 100_000, 10_000, 110_000]

    output = Output(plan.varied({"datasets": "cifar100"}), "table5_pictures")
    _, cells = fakes.measured(output.sections[0], Results(tmp_path))
    page = (ROOT / "docs" / "results.md").read_text("utf-8").replace("−", "-")
    last = cells[cells["variant"].str.contains("iter=1000")]
    assert len(last) == 12
    assert all(f"| {cell.value:.{cell.decimals}f} " in page for cell in last.itertuples())
