"""Tables from records made by hand."""

import subprocess

import pytest

from fedduet.check import stand_ins
from fedduet.core.errors import UserError
from fedduet.paper.latex import escape
from fedduet.paper.measures import Results
from fedduet.paper.output import Output
from fedduet.pipeline.plan import Plan
from tests.fakes import finish, measured

SMALL = {"preset": "paper", "datasets": "cifar100", "partitions": "iid", "tasks": 2}
LAST = {"fedclip": 60, "powder": 70, "fedduet": 65, "fed_ridge": 90}


@pytest.fixture
def ordered(tmp_path):
    """Every run scores 80 after its first task, and then its method's LAST plus its seed."""

    def ordered(name="table1", **config):
        order = Output(Plan({"seeds": [0, 2, 4], **config}, tmp_path), name)
        return finish(order, lambda run: (80, LAST.get(run.method, 50) + run.partition.seed))

    return ordered


def written(order, results):
    order.publish()
    return (results / f"{order.name}.tex").read_text()


def body(tex):
    return [line.removesuffix(r" \\") for line in tex.split(r"\midrule")[1].splitlines()[1:]]


def test_the_best_method_is_bold_even_if_it_is_not_fedduet(ordered, tmp_path):
    tex = written(ordered(**SMALL, methods=["fed_ridge", "powder", "fedduet"]), tmp_path)
    assert body(tex)[1:5] == [
        r"Powder & \textbf{76.00} & \textbf{72.00}",
        "Fed-Duet & 73.50 & 67.00",
        r"\cmidrule{1-3}",
        "Federated ridge & 86.00 & 92.00",
    ]
    assert "Not comparable" not in tex


def test_ties_are_all_bold_and_variants_have_their_own_rows(ordered, tmp_path):
    tex = written(ordered(**SMALL, methods=["fedclip", "fedduet", "fedduet:released"]), tmp_path)
    assert tex.count(r"\textbf{73.50}") == 2
    assert "Fed-Duet (released code) &" in tex
    lines = (tmp_path / "table1.csv").read_text().splitlines()
    assert lines[0] == "table,dataset,partition,tasks,method,variant,metric,value,std"
    assert lines[-1] == "1,cifar100,iid,2,fedduet,released,last_acc,67,2"


def test_table16_has_the_sample_deviation_unless_there_is_one_seed(ordered, tmp_path):
    tex = written(ordered("table16", **SMALL, methods="fedclip"), tmp_path)
    assert body(tex)[1] == r"FedCLIP & 71.00 $\pm$ 1.00"
    tex = written(ordered("table16", **SMALL, methods="fedclip", seeds=0), tmp_path)
    assert body(tex)[1] == "FedCLIP & 70.00"
    assert (tmp_path / "table16.csv").read_text().endswith("avg_acc,70,\n")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"backbone": "ViT-B-32:laion2b_e16"}, r"backbone ViT-B-32:laion2b\_e16"),
        ({"validation": 0.1}, "2,000 validation images"),
        ({"rounds": 3}, "rounds per task: 3"),
        ({"datasets": "digits"}, "1,200 training and 2,000 test images"),
        ({"evaluation": "matched"}, "in proportion to the clients' training images"),
        ({"settings": {"fedclip": {"lr": "1e-2"}}}, "FedCLIP: lr=0.01"),
    ],
)
def test_the_caption_says_how_the_runs_differ_from_the_papers(ordered, tmp_path, change, words):
    tex = written(ordered(**SMALL | change, methods="fedclip"), tmp_path)
    assert "Not comparable with the paper" in tex
    assert words in tex


def test_a_missing_record_is_an_error_and_the_old_table_stays(ordered, tmp_path):
    before = written(order := ordered(**SMALL, methods="fedclip"), tmp_path)
    list(order.jobs.values())[1].output(tmp_path).unlink()
    with pytest.raises(UserError, match=r"seed2/.*record.json is missing"):
        order.publish()
    assert (tmp_path / "table1.tex").read_text() == before


def test_a_demo_table_leaves_the_papers_alone(ordered, tmp_path):
    paper = written(ordered(**SMALL, methods="fedclip"), tmp_path)
    assert written(ordered(methods="fedclip", tasks=2), tmp_path) != paper
    assert (tmp_path / "paper" / "table1.tex").read_text() == paper


def test_an_unofficial_archive_marks_the_table(ordered, tmp_path):
    stand_ins.cifar100(tmp_path / "own")
    tex = written(
        ordered(**SMALL, methods="fedclip", archives=tmp_path / "own", verify=False), tmp_path
    )
    assert "Not comparable with the paper" in tex
    assert "CIFAR-100 (not the official archive): 1,200 training" in tex


def test_delta_is_from_the_full_method_and_less_forgetting_is_better(tmp_path):
    def scores(run):
        return (
            (80, 60) if run.method == "powder" else (90, 60 - run.settings["stability_weight"] * 50)
        )

    order = Output(Plan({"preset": "paper", "tasks": 2, "methods": "powder"}, tmp_path), "table6")
    lines = body(written(finish(order, scores), tmp_path))
    assert lines[1] == r"Powder & 70.00 & $-$2.50 & \textbf{20.00} & $-$15.00"
    assert lines[4] == r"Fed-Duet (Base) & \textbf{75.00} & +2.50 & 30.00 & $-$5.00"
    assert lines[7] == "Fed-Duet (Full) & 72.50 & -- & 35.00 & --"


def test_forgetting_is_a_dash_for_a_single_task(tmp_path):
    order = Output(Plan({"tasks": 1, "methods": "powder"}, tmp_path), "table6")
    assert body(written(finish(order, lambda run: [80]), tmp_path))[1].endswith("& -- & --")
    assert "powder,,forgetting,,\n" in (tmp_path / "table6.csv").read_text()


def test_a_rows_average_is_taken_seed_by_seed(tmp_path):
    def scores(run):
        return [{"cifar100": 60, "tinyimagenet": 40}[run.data.name] + run.partition.seed] * 5

    written(
        finish(Output(Plan({"preset": "paper", "seeds": [0, 2, 4]}, tmp_path), "table12"), scores),
        tmp_path,
    )
    assert (
        "12,,iid,5,fedduet,schedule=joint,avg_acc_mean,52,2\n"
        in (tmp_path / "table12.csv").read_text()
    )


def test_text_stays_text():
    assert escape("R&D_50% <b>") == r"R\&D\_50\% \textless{}b\textgreater{}"
    assert escape("\\input{x}\n\n--é中") == r"\textbackslash{}input\{x\} {-}-é{[U+4E2D]}"


def test_tables_compile_alone_and_inside_a_document(tmp_path, pdflatex, monkeypatch):
    label = "[*" + "".join(map(chr, range(1, 0x180))) + "β中"
    monkeypatch.setattr("fedduet.plugins.registry.Methods.label", lambda _, row: label + row)
    for name in ("table1", "table16"):
        finish(Output(Plan({"preset": "paper", "seeds": [0, 1]}, tmp_path), name)).publish()
    (tmp_path / "own.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        r"\input{table1}\input{table16}\typeout{still reading}\end{document}"
    )
    for name in ("table1", "table16", "own"):
        done = subprocess.run([*pdflatex, name], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stdout[-2000:]
        assert (tmp_path / f"{name}.pdf").exists()
    assert b"still reading" in done.stdout


def test_a_caption_says_in_words_that_a_setting_has_no_value(ordered, tmp_path):
    settings = {"fedduet": {"clip_norm": None, "warmup_steps": 0}}
    tex = written(ordered(**SMALL, methods="fedduet", settings=settings), tmp_path)
    assert r"Fed-Duet: clip\_norm unset, warmup\_steps=0." in tex


@pytest.mark.parametrize(("partitions", "wide"), [("iid", False), ("iid,beta0.5,beta0.1", True)])
def test_a_wide_table_spans_both_columns_of_a_paper(tmp_path, pdflatex, partitions, wide):
    config = {"methods": "fedclip", "partitions": partitions, "tasks": "5,10"}
    tex = written(finish(Output(Plan(config, tmp_path), "table1")), tmp_path)
    assert (r"\begin{table*}" in tex) == wide
    page = r"\documentclass[twocolumn]{article}\usepackage[margin=2cm]{geometry}"
    page += r"\usepackage{booktabs}\begin{document}Text\input{table1}\end{document}"
    (tmp_path / "page.tex").write_text(page)
    subprocess.run([*pdflatex, "page.tex"], cwd=tmp_path, check=True)
    assert "Overfull" not in (tmp_path / "page.log").read_text()


def test_an_average_column_is_the_mean_of_its_rows_own_metrics(tmp_path):
    output = finish(Output(Plan({"methods": "fedclip"}, tmp_path), "table3"))
    _, cells = measured(output.sections[0], Results(tmp_path))
    *recalls, average = cells["value"]
    assert len(set(recalls)) == 6
    assert average == pytest.approx(sum(recalls) / 6)
