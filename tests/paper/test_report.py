"""Verdicts, figures and the report, from made-up records."""

import csv
import re
import subprocess
from unittest.mock import patch

import numpy as np
import pytest

from fedduet.check import stand_ins
from fedduet.core.errors import UserError
from fedduet.evaluation import jobs as inversion
from fedduet.paper import comparison, report
from fedduet.paper.claims import CLAIMS
from fedduet.paper.figures.render import draw
from fedduet.paper.figures.style import LOOKS
from fedduet.paper.measures import METRICS, Results, Stored
from fedduet.paper.output import Output
from fedduet.paper.printed import printed
from fedduet.paper.verdicts import Check, overall
from fedduet.pipeline.plan import Plan
from fedduet.runs import bundle
from tests.fakes import finish, measured

SMALL = {"preset": "paper", "datasets": "cifar100", "tasks": 2, "seeds": [0, 1, 2]}


def verdict(folder, words, score, only=lambda job: True, **config):
    (claim,) = (claim for claim in CLAIMS if words in claim.text)
    order = Output(Plan(SMALL | config, folder), claim.target)
    finish(order, lambda run: [score(run) + 5 * run.partition.seed] * 2, only)
    with patch.object(comparison, "CLAIMS", [claim]):
        return comparison.findings([measured(order.sections[0], Results(folder, True))])[0].verdict


@pytest.mark.parametrize(
    ("leads", "expected"),
    [
        ((1, 1.2, 0.8), "holds"),
        ((-1, -1.2, -0.8), "fails"),
        ((3, -2, 1), "within seed noise"),
        ((0, 0, 0), "within seed noise"),
    ],
)
def test_a_lead_is_judged_against_the_seeds_noise_and_not_against_references(
    tmp_path, leads, expected
):
    def score(run):
        return {"fedduet": 60 + leads[run.partition.seed], "fed_ridge": 80}.get(run.method, 60)

    assert verdict(tmp_path, "every column of Table 1", score, partitions="iid") == expected


def test_a_missing_run_blocks_a_verdict_unless_the_claim_has_already_failed(tmp_path):
    def judged(folder, fedavg):
        scores = {"fedduet": 70, "fedavg": fedavg}
        return verdict(
            tmp_path / folder,
            "every column of Table 1",
            lambda run: scores.get(run.method, 60),
            only=lambda run: (run.method, run.partition.seed) != ("powder", 2),
            partitions="iid",
        )

    assert (judged("a", 60), judged("b", 80)) == ("not run", "fails")


@pytest.mark.parametrize(
    ("words", "worse", "cases"),
    [
        (
            "Fed-Duet loses about 2",
            lambda r: r.partition.scheme != "iid",
            {2: "holds", 3: "tie", 9: "fails"},
        ),
        (
            "pFedMoAP loses",
            lambda r: r.partition.scheme != "iid",
            {24: "holds", 12: "tie", 2: "fails", 40: "fails"},
        ),
        (
            "Noise on",
            lambda r: r.settings["summary_noise"] == 10,
            {0.1: "holds", 0.3: "tie", 1: "fails"},
        ),
        ("parametric pathway", lambda r: r.settings.get("pathways") == "semantic", None),
        ("semantic pathway", lambda r: r.settings.get("pathways") == "parametric", None),
        ("cross-modal loss", lambda r: r.settings.get("cross_modal_weight") == 0, None),
        ("stability loss", lambda r: r.settings.get("stability_weight") == 0, None),
        ("experts first", lambda r: r.settings["order"] != "parametric_first", None),
        ("K-means", lambda r: r.settings["pool_start"] != "kmeans", None),
        ("gate beats", lambda r: r.settings["dispatch"] == "random", None),
    ],
)
def test_claims_hold_fail_and_tie(tmp_path, words, worse, cases):
    for loss, expected in (cases or {1: "holds", 0: "tie", -1: "fails"}).items():
        found = verdict(
            tmp_path / str(loss),
            words,
            lambda run, loss=loss: 60 - loss * worse(run),
            methods=["fedduet", "pfedmoap"],
            partitions=["iid", "beta0.1"],
        )
        assert found == expected.replace("tie", "within seed noise")


@pytest.mark.parametrize(("rival", "expected"), [("pfedmoap", "holds"), ("powder", "fails")])
def test_less_memory_is_better(tmp_path, rival, expected):
    # A made-up run's memory grows with the length of its method's name.
    assert verdict(tmp_path, "least memory", lambda run: 60, methods=["fedduet", rival]) == expected


@pytest.mark.parametrize(
    ("words", "times", "expected"),
    [
        ("below full", 101, "holds"),
        ("below full", 99, "fails"),
        ("below MoAFCL", 6, "holds"),
        ("below MoAFCL", 4, "fails"),
    ],
)
def test_traffic_is_judged_by_its_ratio(tmp_path, monkeypatch, words, times, expected):
    traffic = METRICS["traffic_mb"]._replace(
        read=lambda run, _: 7 if run.job.method == "fedduet" else 7 * times
    )
    monkeypatch.setitem(METRICS, "traffic_mb", traffic)
    assert verdict(tmp_path, words, lambda run: 60, partitions="iid") == expected


def test_short_runs_judge_the_costs_until_figure_3_has_run(tmp_path, monkeypatch):
    def traffic(run, _):
        rival = 600 if run.job.stop_after_task else 6
        return 1 if run.job.method == "fedduet" else rival

    def judged():
        sections = [measured(each.sections[0], Results(tmp_path, True)) for each in (whole, short)]
        found = comparison.findings(sections)[0]
        return found.claim.target, found.verdict, found.comparable

    monkeypatch.setitem(METRICS, "traffic_mb", METRICS["traffic_mb"]._replace(read=traffic))
    monkeypatch.setattr(comparison, "CLAIMS", [c for c in CLAIMS if "below full" in c.text])
    plan = Plan({"preset": "paper"}, tmp_path)
    whole, short = Output(plan, "figure3"), finish(Output(plan, "figure3_costs"))
    assert judged() == ("figure3_costs", "one seed, positive", True)
    assert {
        (run.data.train_per_class, run.settings.get("rounds", 2), run.steps)
        for run in short.jobs.values()
    } == {(4, 2, 2)}
    short.publish()
    assert "17 of 17 runs, memory is a CPU's" in (tmp_path / "figure3_costs.tex").read_text()
    finish(whole)
    assert judged() == ("figure3", "fails", True)


@pytest.mark.parametrize(
    ("gain", "control", "expected"), [(0.5, 3, "holds"), (2, 3, "fails"), (0, 0.5, "inconclusive")]
)
def test_an_attack_is_judged_only_if_its_control_works(
    tmp_path, monkeypatch, gain, control, expected
):
    monkeypatch.setattr(Stored, "gain", lambda _, at: [gain, 0, control, 0][at[0]])
    assert verdict(tmp_path, "cannot be inverted", lambda run: 60) == expected


def test_the_pictures_seed_judges_the_attack_until_table_5_has_run(tmp_path, monkeypatch):
    monkeypatch.setattr(Stored, "gain", lambda _, at: [2, 0, 3, 0][at[0]])
    monkeypatch.setattr(comparison, "CLAIMS", [c for c in CLAIMS if "inverted" in c.text])
    plan = Plan({"preset": "paper", "datasets": "cifar100"}, tmp_path)
    outputs = Output(plan, "table5"), finish(Output(plan, "table5_pictures"))
    sections = [measured(each.sections[0], Results(tmp_path, True)) for each in outputs]
    found = comparison.findings(sections)[0]
    assert (found.claim.target, found.verdict) == ("table5_pictures", "one seed, negative")


def test_one_lucky_seed_does_not_overrule_a_control_that_fails_over_all_seeds(
    tmp_path, monkeypatch
):
    def gain(stored, at):
        control = 2 if stored.path == lucky else 0
        return [0, 0, control, 0][at[0]]

    monkeypatch.setattr(Stored, "gain", gain)
    monkeypatch.setattr(comparison, "CLAIMS", [c for c in CLAIMS if "inverted" in c.text])
    plan = Plan({"preset": "paper", "datasets": "cifar100"}, tmp_path)
    outputs = [finish(Output(plan, name)) for name in ("table5", "table5_pictures")]
    (lucky,) = (job.output(tmp_path) for job in outputs[1].jobs.values())
    sections = [measured(each.sections[0], Results(tmp_path)) for each in outputs]
    found = comparison.findings(sections)[0]
    assert (found.claim.target, found.verdict) == ("table5", "inconclusive")


@pytest.mark.parametrize(
    ("picture", "batch", "expected"),
    [
        (8, (200, 18), 20 * np.log10(110 / 10)),  # the best strangers are as near to grey as to 8
        (128, (127, 20), 0),  # a blank picture gains nothing, though it is very like 127
        (128, (128, 20), 0),  # and though it is the very same
        (8, (8, 200), 10 * np.log10(12 * 120**2)),  # an exact match counts as a rounding error
    ],
)
def test_the_gain_is_over_a_grey_picture_and_over_other_images(tmp_path, picture, batch, expected):
    def grey(*levels):
        return np.array([np.full((8, 8, 3), level, np.uint8) for level in levels])

    job = Plan({}, tmp_path).inversion("digits", 0).replaced(attacks=((2, 0),))
    arrays = {
        "pictures": grey(picture)[None],
        "originals": grey(*batch),
        "strangers": grey(68, 250, 200, 68),
    }
    inversion.FORMAT.write_arrays(job.output(tmp_path), arrays)
    assert Stored(job.output(tmp_path)).gain((0, 0, 2)) == pytest.approx(expected)


@pytest.mark.parametrize("own", [False, True])
def test_a_bundle_has_no_real_image_and_gives_the_same_scores(tmp_path, own):
    config = {"datasets": str(stand_ins.own_data(tmp_path) / "classes") if own else "digits"}
    kept = {"psnr", "ssim", "over_grey", "strangers_over_grey"}
    here = finish(Output(Plan(config, tmp_path / "here"), "table5_pictures"))
    bundle.export(here.jobs.values(), tmp_path / "here", tmp_path / "sent")
    (sent,) = tmp_path.glob("sent/inversions/*/pictures.npz")
    assert set(inversion.FORMAT.read_arrays(sent)) == (kept if own else kept | {"pictures"})

    bundle.take_in(tmp_path / "sent", tmp_path / "there")
    here.publish()
    Output(Plan(config, tmp_path / "there"), "table5_pictures").publish()
    tables = [(tmp_path / side / "table5_pictures.csv").read_text() for side in ("here", "there")]
    assert "psnr_gain" in tables[0]
    assert tables[0] == tables[1]


def test_the_noise_is_a_one_sided_t_bound():
    assert Check("", [1, 2, 3]).noise == pytest.approx(2.920 / 3**0.5, rel=1e-3)
    assert Check("", [0.01]).verdict == "one seed, positive"
    assert overall([]) == "not run"


def test_a_method_has_one_colour_and_a_band_over_seeds(tmp_path):
    plan, colours = Plan({"seeds": [0, 1]}, tmp_path), set()
    for name in ("figure2", "figure3", "figure4"):
        section = finish(Output(plan, name)).sections[0]
        axes = draw(*measured(section, Results(tmp_path)), Results(tmp_path)).figure.axes[
            name == "figure3"
        ]
        colours |= {(line.get_label(), line.get_color()) for line in axes.lines}
        assert len(axes.collections) == len(axes.lines)
    assert len(colours) == len({colour for _, colour in colours}) == len(LOOKS)


def test_a_figure_under_the_papers_preset_names_what_was_changed(tmp_path):
    config = {"preset": "paper", "seeds": 0, "methods": "fedclip", "datasets": "digits"}
    section = finish(Output(Plan(config | {"rounds": 3}, tmp_path), "figure2")).sections[0]
    figure = draw(*measured(section, Results(tmp_path)), Results(tmp_path)).figure
    assert figure.get_suptitle().endswith("; changed: rounds, datasets")


LABEL = "R&D_50% <b> $x^{$"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    config = {"preset": "paper", "seeds": [0], "methods": ["fedclip", "fedduet", "zeroshot"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "fedduet.plugins.registry.Methods.label",
            lambda _, row: LABEL if row == "fedclip" else row,
        )
        plan = Plan(config, tmp_path_factory.mktemp("results"))
        return finish(Output(plan, "report")), Output(plan, "paper")


def test_the_report_is_one_page_with_ours_beside_the_papers(finished):
    order = finished[0]
    order.publish()
    page = (order.plan.results / "report.html").read_text()
    assert not re.findall(r'(?:src|href)="(?!data:|#)', page)
    assert set(re.findall(r'href="#([^"]+)"', page)) <= set(re.findall(r'id="([^"]+)"', page))
    assert page.count("<h3 ") == 27
    assert "paper 86.21" in page
    assert "An abacus" in page
    assert "R&amp;D_50% &lt;b&gt;" in page
    assert 'class="missing"' not in page

    first = next(csv.DictReader((order.plan.results / "comparison.csv").read_text().splitlines()))
    assert (first["method"], first["printed"], first["comparability"]) == (
        "fedclip",
        "78.21",
        "comparable",
    )
    assert float(first["difference"]) == pytest.approx(float(first["value"]) - 78.21)
    claims = {
        row["target"]: row
        for row in csv.DictReader((order.plan.results / "claims.csv").read_text().splitlines())
    }
    assert claims["table1"]["comparability"] == "not comparable"  # most rivals were left out
    assert claims["table15"]["comparability"] == "comparable"


def test_the_pdf_has_every_table_and_figure(finished, pdflatex):
    order = finished[1]
    order.publish()
    assert order.request.is_published(order.plan.results)
    text = subprocess.check_output(["pdftotext", order.plan.results / "paper.pdf", "-"], text=True)
    assert re.findall(r"Table (\d+):", text) == [str(n) for n in range(1, 21)]
    assert re.findall(r"Figure (\d+):", text) == [str(n) for n in range(2, 8)]


def test_missing_runs_are_marked_part_way_and_are_an_error_otherwise(tmp_path):
    order = Output(Plan({"seeds": [0, 1], "methods": ["fedclip", "fedduet"]}, tmp_path), "report")
    finish(
        order,
        only=lambda job: (
            getattr(job, "method", "") == "fedclip"
            or "fedduet/digits_iid_T5_seed0" in getattr(job, "name", "")
        ),
    )
    page = report.write(order.request, Results(tmp_path, partial=True))[0].decode()
    table1 = page[page.index('id="table1"') : page.index('id="table2"')]
    assert (table1.count(">1 of 2 seeds<"), table1.count(">not run<")) == (2, 2)
    assert 'class="best"' not in table1
    with pytest.raises(UserError, match="is missing"):
        order.publish()
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize(("lead", "sign"), [(9, "positive"), (-9, "negative"), (0, "zero")])
def test_one_seed_gives_only_a_sign(tmp_path, lead, sign):
    def score(run):
        return 60 + lead * (run.method == "fedduet")

    assert verdict(tmp_path, "column of Table 1", score, seeds=[0]) == f"one seed, {sign}"


@pytest.mark.parametrize("methods", [None, ["fedduet:released", "fedclip"]])
def test_each_reading_of_fedduet_gets_its_own_verdict(tmp_path, monkeypatch, methods):
    claims = [own for own in CLAIMS if own.target in ("table2", "table15")]
    monkeypatch.setattr(comparison, "CLAIMS", claims)

    def score(run):
        released, gate = run.settings.get("as_released"), run.settings.get("dispatch") == "gate"
        return [60 + (5 if released else -5) * gate] * run.partition.tasks

    plan = Plan(SMALL | {"methods": methods}, tmp_path)
    orders = [finish(Output(plan, claim.target), score) for claim in claims]
    sections = [measured(order.sections[0], Results(tmp_path)) for order in orders]
    found = [(own.reading, own.verdict) for own in comparison.findings(sections)]
    assert [reading for reading, _ in found] == ["fedduet", "fedduet:released"] * 2
    expected = ["not run", "holds"] * 2 if methods else ["fails", "holds", "fails", "not run"]
    assert [verdict for _, verdict in found] == expected
    if methods:
        (section,) = Output(
            Plan({"preset": "paper", "methods": methods}, tmp_path), "table15"
        ).sections
        assert all(printed(spec.printed_as) for spec in section.parts[0][1])
        assert section.parts[0][1][0].key.variant == "released;selection=random"
