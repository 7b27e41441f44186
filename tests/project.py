"""Copies of the project, and calls of Snakemake and the command line in them."""

import csv
import os
import re
import shutil
import subprocess
import sys
import time

from fedduet.core.source_code import ROOT
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan

TABLE = "results/table1.tex"


def copy_project(folder):
    """With its compiled modules, which each copy would otherwise compile again."""
    for name in ("fedduet", "workflow", "profiles", "envs", "examples", "measured"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("Snakefile", "config.yaml"):
        shutil.copy(ROOT / name, folder)
    return folder


def store_backbone(project, folder):
    """Snakemake would start a process for this job, which would spend its time importing torch."""
    results = project / "results"
    ensure(Plan({"backbone": f"local-dir:{folder}"}, results).weights, results)


def call(project, module, *arguments, succeeds=True, **environment):
    done = subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=project,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | environment,
    )
    assert (done.returncode == 0) == succeeds, done.stdout[-4000:]
    return done.stdout


def snakemake(project, *arguments, targets=(TABLE,), **options):
    return call(project, "snakemake", "--cores", "all", *targets, *arguments, **options)


def trained(output):
    return sorted(re.findall(r"output: results/runs/(\w+)/", output))


def values(project):
    rows = csv.DictReader((project / "results" / "table1.csv").read_text().splitlines())
    names = ((":".join(filter(None, (row["method"], row["variant"]))), row) for row in rows)
    return {(name, row["partition"], row["metric"]): float(row["value"]) for name, row in names}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def wait_for(condition, seconds=240):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return found
