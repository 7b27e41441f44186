"""Tables from records made by hand."""

import csv
import subprocess

import pytest

from fedduet.errors import UserError
from fedduet.federation.record import Count, Record
from fedduet.paper.latex import escape
from fedduet.paper.order import plan_table
from fedduet.paper.render import render
from fedduet.plan import Plan

SMALL = {"preset": "paper", "datasets": "cifar100", "partitions": "iid", "tasks": 5}
LAST = {"fedclip": 60, "powder": 70, "fedduet": 65, "fed_ridge": 90}


@pytest.fixture
def ordered(tmp_path):
    """Every run scores 80 after its first task, and then its method's LAST plus its seed."""

    def ordered(name="table1", official=True, **config):
        order, runs = plan_table(Plan({"seeds": [0, 2, 4], **config}, tmp_path), name)
        for run in runs:
            scores = (80, LAST.get(run.method, 50) + run.partition.seed)
            Record(
                key=run.key,
                run=run.model_dump(mode="json"),
                data={"label": "Data", "official": official, "n_train": 1200, "n_test": 100},
                counts=[
                    Count(step=i, task=0, client=0, correct=n, total=100)
                    for i, n in enumerate(scores)
                ],
                exchanges=[],
                memory={},
                seconds={},
                environment={},
            ).write(run.output(tmp_path))
        return order

    return ordered


def written(order, results):
    render(order, results)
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
    assert "Fed-Duet (released) &" in tex
    lines = (tmp_path / "table1.csv").read_text().splitlines()
    assert lines[0] == "table,dataset,partition,tasks,method,variant,metric,value,std"
    assert lines[-1] == "1,cifar100,iid,5,fedduet,released,last_acc,67.0000,2.0000"


def test_table16_has_the_sample_deviation_unless_there_is_one_seed(ordered, tmp_path):
    tex = written(ordered("table16", **SMALL, methods="fedclip"), tmp_path)
    assert body(tex)[0] == r"FedCLIP & 71.00 $\pm$ 1.00"
    tex = written(ordered("table16", **SMALL, methods="fedclip", seeds=0), tmp_path)
    assert body(tex)[0] == "FedCLIP & 70.00"
    assert (tmp_path / "table16.csv").read_text().endswith("avg_acc,70.0000,\n")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"official": False}, "Data (not the official archive): 1,200 training"),
        ({"backbone": "ViT-B-32:laion2b_e16"}, r"backbone ViT-B-32:laion2b\_e16"),
        ({"validation": 0.1}, "100 validation images"),
        ({"rounds": 3}, "rounds per task: 3"),
        ({"datasets": "digits"}, "1,200 training and 100 test images"),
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
    (tmp_path / order.rows[0].records[1]).unlink()
    with pytest.raises(UserError, match=r"seed2/.*record.json is missing"):
        render(order, tmp_path)
    assert (tmp_path / "table1.tex").read_text() == before


def test_a_demo_table_leaves_the_papers_alone(ordered, tmp_path):
    paper = written(ordered(**SMALL, methods="fedclip"), tmp_path)
    assert written(ordered(methods="fedclip"), tmp_path) != paper
    assert (tmp_path / "paper" / "table1.tex").read_text() == paper


@pytest.mark.parametrize("name", ["table1", "table16"])
def test_the_papers_tables_have_a_cell_for_every_printed_one(ordered, tmp_path, shared, name):
    def places(path):
        rows = csv.reader(path.read_text().splitlines())
        return {tuple(row[:7]) for row in rows if f"table{row[0]}" == name}

    render(ordered(name, preset="paper", seeds=0), tmp_path)
    printed = places(shared / "paper" / "reported.csv")
    assert printed
    assert printed < places(tmp_path / f"{name}.csv")


def test_text_stays_text():
    assert escape("R&D_50% <b>") == r"R\&D\_50\% \textless{}b\textgreater{}"
    assert escape("\\input{x}\n\n--é中") == r"\textbackslash{}input\{x\} {-}-é{[U+4E2D]}"


def test_tables_compile_alone_and_inside_a_document(ordered, tmp_path, pdflatex):
    order = ordered(preset="paper", seeds=[0, 1])
    label = "[*" + "".join(map(chr, range(1, 0x180))) + "β中"
    rows = [order.rows[0], order.rows[1].model_copy(update={"label": label}), *order.rows[2:]]
    render(order.model_copy(update={"rows": rows}), tmp_path)
    render(ordered("table16", preset="paper", seeds=[0, 1]), tmp_path)
    (tmp_path / "own.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        r"\input{table1}\input{table16}\typeout{still reading}\end{document}"
    )
    for name in ("table1", "table16", "own"):
        done = subprocess.run([*pdflatex, name], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stdout[-2000:]
        assert (tmp_path / f"{name}.pdf").exists()
    assert b"still reading" in done.stdout
