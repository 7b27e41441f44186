"""The demo from an empty folder: ./run pytest -m demo."""

import csv
import subprocess

import pytest

from fedduet.paper.experiments import TARGETS
from tests.project import TABLE, call, copy_project, snakemake, trained, values

pytestmark = pytest.mark.demo


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Shared, so that the demo's backbone is pretrained once."""
    return copy_project(tmp_path_factory.mktemp("demo"))


def test_fedduet_gains_five_points_in_the_demo_table(project, pdflatex):
    assert len(trained(snakemake(project, "-n"))) >= 30
    snakemake(project, "--config", "methods=[fedduet,zeroshot]")
    table = values(project)
    for partition in ("iid", "beta0.1"):
        assert table["zeroshot", partition, "avg_acc"] > 15
        assert table["fedduet", partition, "avg_acc"] >= table["zeroshot", partition, "avg_acc"] + 5
    subprocess.run([*pdflatex, TABLE], cwd=project, check=True)


def test_every_target_at_a_reduced_size(project, pdflatex):
    small = ("--config", "train_per_class=1", "test_per_class=2", "partitions=iid", "tasks=2")
    small += ("methods=[fedclip,fedduet,zeroshot]", "clients=2", "student_steps=3")
    small += ("settings={fedduet: {batch_size: 32}}",)
    # Snakemake starts a process for each job, so it runs each rule once, and `make` does the rest.
    first = ("results/table9.tex", "results/table5_pictures.pdf")
    output = snakemake(project, "--omit-from", "train", *small, targets=first)
    assert all(f"rule {name}:" in output for name in ("prune", "distil", "features", "invert"))
    call(project, "fedduet", "make", *TARGETS, "report", "figure3_costs", *small)
    again = [f"results/{name}" for name in ("table5.tex", "table7.tex", "figure6.pdf", "paper.pdf")]
    for name in again[:-1]:
        (project / name).unlink()
    snakemake(project, *small, targets=again)
    assert "Nothing to be done" in snakemake(project, *small, targets=again)
    names = [f"table{n}.{kind}" for n in range(1, 21) for kind in ("tex", "csv")]
    names += [f"figure{n}.{kind}" for n in range(2, 8) for kind in ("pdf", "png", "csv")]
    names += ["figure3_costs.tex", "report.html", "comparison.csv", "claims.csv", "paper.pdf"]
    results = project / "results"
    for name in names:
        assert (results / name).read_bytes() == (results / "demo" / name).read_bytes()
    rows = list(csv.DictReader((project / "results" / "comparison.csv").read_text().splitlines()))
    assert len(rows) > 200
    assert all(row["value"] and row["comparability"] == "not comparable" for row in rows)
