"""The package outside its checkout: ./run pytest -m package."""

import ast
import graphlib
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from fedduet.core import source_code
from fedduet.core.source_code import ROOT
from fedduet.pipeline.conda import link_library
from tests.project import copy_project, values


@pytest.mark.package
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_table_1_builds_where_the_package_is_installed(origin, tmp_path, tiny_folder):
    def run(*words, cwd=tmp_path):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(words, cwd=cwd, env=clean, check=True)

    source = copy_project(tmp_path / "source")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    # A new environment, which borrows this one's libraries but not its link to the checkout.
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    python, fedduet = tmp_path / "env/bin/python", tmp_path / "env/bin/fedduet"
    if origin == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", source)
        (wanted,) = tmp_path.glob("*.whl")
    else:
        run("git", "init", cwd=source)
        run("git", "add", ".", cwd=source)
        run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", cwd=source)
        wanted = f"git+{source.as_uri()}"
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", wanted)
    shutil.rmtree(source)
    shipped = [path for kind in ("py", "json", "j2") for path in ROOT.glob(f"fedduet/**/*.{kind}")]
    assert all((site / path.relative_to(ROOT)).exists() for path in shipped)

    run(fedduet, "init", study := tmp_path / "my study")
    planned = subprocess.check_output([python, "-m", "snakemake", "-n"], cwd=study, text=True)
    assert "results/report.html" in planned
    if origin == "git":  # pip builds a wheel from it too, so its files behave as that one's do
        return
    config = [f"backbone=local-dir:{tiny_folder}", "partitions=iid", "train_per_class=1"]
    config += ["own_methods=examples/promptfl.py", "methods=[promptfl,zeroshot]"]
    config += ["test_per_class=1", "tasks=2", "rounds=1"]
    run(python, "-m", "snakemake", "-c2", "results/table1.tex", "--config", *config, cwd=study)
    assert len(values(study)) == 4
    run(fedduet, "check", "examples/promptfl.py", cwd=study)


def test_another_environment_gets_the_library_and_nothing_beside_it(tmp_path):
    folder = link_library(tmp_path)
    assert link_library(tmp_path) == folder
    script = "import importlib.util as u, fedduet.core.errors as e\n"
    script += "print(e.__file__, u.find_spec('tests'))"
    bare = [sys.executable, "-S", "-P", "-c", script]
    printed = subprocess.check_output(bare, env={"PYTHONPATH": str(folder)}, text=True)
    assert printed == f"{folder}/fedduet/core/errors.py None\n"


def test_no_import_cycles():
    graph = {}
    for path in ROOT.glob("fedduet/**/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        nodes = (n for n in ast.walk(source_code.parse(module)) if isinstance(n, ast.ImportFrom))
        graph[module] = {
            inner if source_code.locate(inner := f"{node.module}.{alias.name}") else node.module
            for node in nodes
            for alias in node.names
        }
    graph["fedduet"] = set()  # its imports are for type checkers alone
    graphlib.TopologicalSorter(graph).prepare()
    assert "fedduet.core.job" in graph["fedduet.runs.damage"]
