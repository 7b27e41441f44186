"""The manual leads somewhere, and its results are those in measured/."""

import csv
import re

from benchmarks import reproduction, results
from fedduet.core.source_code import ROOT
from fedduet.federation.record import EMBEDDINGS, Record
from fedduet.paper import studies
from fedduet.paper.comparison import comparison_csv
from fedduet.paper.measures import Results, Stored
from fedduet.paper.output import Output
from fedduet.paper.printed import printed
from fedduet.paper.request import Key
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import Methods
from fedduet.runs import bundle
from fedduet.runs.jobs import Run
from tests import fakes


def test_the_manuals_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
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
    for path, text in results.pages(ROOT / "measured").items():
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


def test_each_measured_run_is_sealed_small_and_on_real_weights():
    """A contributed run must pass this, and so must match its code's identity above."""
    for path in bundle.check_bundle(ROOT / "measured"):
        if path.name != "record.json":
            continue
        record, text = Record.read(path), path.read_text("utf-8")
        run, weights = Run.from_record(record.run), record.run["weights"]
        assert '"seal"' in text, f"{path}: export it again, so that it is sealed"
        assert weights.get("whole", weights)["source"].endswith(":openai"), path
        assert not (run.user_code or run.data.own or run.data.validation or run.trial), path
        assert not re.search(r'"(found|path)":"[^"]*/', text), f"{path} names a local path"
        most = 3_000_000 if Stored(path).has_array(EMBEDDINGS) else 500_000
        assert sum(file.stat().st_size for file in path.parent.iterdir()) < most, path


def test_a_contributed_cell_moves_from_proved_to_regenerated(tmp_path):
    config = {"preset": "paper", "datasets": "cifar100", "partitions": "iid", "tasks": 5}
    for keys in ({"methods": "powder"}, {"methods": "moafcl", "rounds": 2}):
        output = Output(Plan(config | keys | {"seeds": 2005}, tmp_path / "results"), "table1")
        fakes.finish(output, lambda run: [90, 80, 70, 60, 50])
        bundle.export(output.jobs.values(), tmp_path / "results", tmp_path / "sent")
    states = reproduction.States(tmp_path / "sent")
    # Of Table 1's twelve methods with 24 values each, three have no code to be compared with.
    assert list(states.counts("table1").values()) == [2, 0, 9 * 24 - 2, 3 * 24]
    key = Key("1", "cifar100", "iid", "5", "powder", "", "avg_acc")
    assert states.gaps[key] == 70 - float(printed(key).text)
    assert list(states.counts("table9").values()) == [0, 64, 0, 0]
    assert states.counts("table3", "table15", "table17", "table18")["Explained"] == 4


def test_a_studys_tables_by_hand(tmp_path):
    config = {"preset": "paper", "datasets": "cifar100", "partitions": "iid", "tasks": 5}
    plan = Plan(config | {"methods": "fedclip,fedduet:released", "seeds": [1, 3]}, tmp_path)
    fakes.finish(Output(plan, "table1"), lambda run: [90, 80, 70, 60, 50 + run.partition.seed])
    fakes.finish(Output(plan.varied({"stop_after_round": 1}), "table19"), lambda run: [90])
    text = results.all_studies(results.read_runs(tmp_path))
    assert "| Fed-Duet (released code) | 70.40 / 52.00 (2 seeds) |" in text
    assert "as printed" not in text  # these runs claim too few images
    assert re.search(r"\| Fed-Duet \(released code\) \| 1 \| [\d.]+ \|", text)
    assert "not the whole dataset" in text


def test_all_rounds_come_from_the_longest_run(tmp_path):
    config = {"preset": "paper", "datasets": "cifar100", "methods": "fedduet", "seeds": 1}

    def table_after(rounds):
        fakes.finish(Output(Plan(config | {"stop_after_round": rounds}, tmp_path), "table19"))
        return results.markdown(studies.round_table(results.read_runs(tmp_path)))

    alone = table_after(4)
    assert re.findall(r"\| Fed-Duet \| (\d+) ", alone) == ["1", "2", "3", "4"]
    assert [table_after(rounds) for rounds in (1, 2, 3)] == [alone] * 3


def test_a_row_from_other_hardware_is_named(tmp_path):
    config = {"preset": "quick", "partitions": "iid", "methods": "zeroshot,fedclip,fed_ridge"}
    fakes.finish(Output(Plan(config, tmp_path), "table1"))
    (path,) = tmp_path.glob("runs/fed_ridge/*/*/record.json")
    fakes.rewrite(path, '"An abacus"', '"CPU, 1 threads then CPU, 2 threads"')
    expected = "An abacus, float32. On CPU, float32: Federated ridge"
    assert studies.hardware(results.read_runs(tmp_path)) == expected


def test_a_row_says_whose_settings_it_has(tmp_path):
    for keys in ({}, {"rounds": 10}, {"rounds": 4}, {"rounds": 2}):
        config = {"preset": "quick", "partitions": "iid", "methods": "fedclip"}
        fakes.finish(Output(Plan(config | keys, tmp_path), "table1"))
    remarks = ["quick settings", "own optimiser"]
    remarks += ["own optimiser, rounds: 2", "own optimiser, rounds: 4"]
    assert sorted(results.read_runs(tmp_path)["Method"]) == sorted(f"FedCLIP, {r}" for r in remarks)


def test_only_the_short_runs_for_costs_are_left_out_of_the_studies(tmp_path):
    config = {"preset": "quick", "partitions": "iid", "train_per_class": 4, "test_per_class": 1}
    fakes.finish(Output(Plan(config | {"methods": "fedclip"}, tmp_path), "figure3_costs"))
    fakes.finish(Output(Plan(config | {"methods": "zeroshot"}, tmp_path), "table1"))
    assert list(results.read_runs(tmp_path)["Method"]) == ["Zero-shot CLIP"]


def test_a_private_row_names_its_other_settings_too(tmp_path):
    for settings in ({"epsilon": 3}, {"epsilon": 3, "text_weight": 0}):
        config = {"preset": "quick", "partitions": "iid", "methods": "fed_moments"}
        plan = Plan(config | {"settings": {"fed_moments": settings}}, tmp_path)
        fakes.finish(Output(plan, "table1"))
    assert sorted(results.read_runs(tmp_path)["Method"]) == [
        "Federated moments, ε=3",
        "Federated moments, ε=3, text_weight: 0",
    ]


def test_tables_5b_and_7_build_from_the_measured_files_alone(tmp_path):
    bundle.take_in(ROOT / "measured", tmp_path)
    plan = Plan({"preset": "paper", "datasets": "cifar100,tinyimagenet", "seeds": 42}, tmp_path)
    _, sizes = fakes.measured(Output(plan, "table7").sections[0], Results(tmp_path))
    assert list(sizes["value"]) == [100, 50_000, 10_000, 60_000, 200, 100_000, 10_000, 110_000]

    output = Output(plan, "table5_pictures")
    _, cells = fakes.measured(output.sections[0], Results(tmp_path))
    page = (ROOT / "docs" / "results.md").read_text("utf-8").replace("−", "-")
    last = cells[cells["variant"].str.contains("iter=1000")]
    assert len(last) == 24
    assert all(f"| {cell.value:.{cell.decimals}f} " in page for cell in last.itertuples())
