"""`fedduet status`, progress, and the sharing of GPUs."""

import io
import logging
import os
import socket
import subprocess
import sys
import time

import pytest

from fedduet.cli import main
from fedduet.cli.console import logging_to
from fedduet.core.errors import UserError
from fedduet.paper.output import Output
from fedduet.pipeline import progress as attempt
from fedduet.pipeline.plan import Plan
from fedduet.pipeline.progress import Attempt, standing
from fedduet.pipeline.status import describe
from tests import fakes
from tests.project import wait_for

LOG = logging.getLogger("fedduet.test")


def test_status_counts_runs_names_logs_and_estimates_the_rest(tmp_path, capsys):
    config = ["--config", "methods=fedclip", "partitions=iid", "seeds=[1,2,3,4,5]"]
    plan = Plan({"methods": "fedclip", "partitions": "iid", "seeds": [1, 2, 3, 4, 5]}, tmp_path)
    order = Output(plan, "table1")
    done, running, failed, cut, _ = order.jobs.values()

    def status():
        main(["status", "results/table1.tex", f"--results={tmp_path}", *config])
        return capsys.readouterr().out

    assert "5 pending\nTime left: unknown" in status()
    fakes.finish(order, only=lambda job: job in (done, cut))
    path = done.output(tmp_path)
    fakes.rewrite(path, '"training": 1', '"training": 3600')
    cut.output(tmp_path).write_text("{")
    for job in (failed, done.features):
        with pytest.raises(UserError), Attempt(job.output(tmp_path), tmp_path / f"{job.key}.log"):
            raise UserError("it diverged")
    with Attempt(running.output(tmp_path), None) as live:
        live.emit(logging.makeLogRecord({"done": 0.5}))
        live._write()
        text = status()
    assert "5 runs: 1 finished, 1 running, 2 failed, 1 pending" in text
    assert f"running  {running.name} at 50%" in text
    assert f"{failed.name} at 0%: it diverged\n         log: {tmp_path}/{failed.key}.log" in text
    assert f"failed   features {done.features.key}" in text
    assert f"{cut.output(tmp_path)} is damaged" in text
    assert "about 3.5 hours on one device." in text


def test_no_run_is_timed_by_another_method_or_an_imported_run(tmp_path):
    config = {"methods": "zeroshot,fedclip,fedduet", "partitions": "iid", "seeds": [1, 2]}
    order = Output(Plan(config, tmp_path), "table1")
    fakes.finish(order, only=lambda run: run.partition.seed == 1 and run.method != "fedduet")
    next(tmp_path.glob("runs/fedclip/*/*")).joinpath("imported.txt").touch()
    text = describe(order.jobs.values(), tmp_path)
    assert "unknown for 3 runs, since no run like those of fedclip, fedduet has finished" in text
    assert "The other 1 take about 1 seconds" in text


def test_a_running_job_is_timed_by_its_own_pace_since_it_resumed(tmp_path):
    order = Output(Plan({"methods": "fedclip", "partitions": "iid"}, tmp_path), "table1")
    features = next(iter(order.jobs.values())).features

    def line_after(**report):
        live.emit(logging.makeLogRecord(report))
        live._write()
        return describe(order.jobs.values(), tmp_path).splitlines()[1]

    with Attempt(features.output(tmp_path), None) as live:
        assert line_after(done=0.4, created=100).endswith(f"at 40%: on {socket.gethostname()}")
        assert line_after(done=0.5, created=3700).endswith(", about 5.0 hours left")
        assert line_after(msg="no progress", created=9000).endswith(", about 5.0 hours left")
        assert line_after(done=0.9, created=9100).endswith(", about 30.0 minutes left")


@pytest.mark.parametrize(
    ("host", "pid", "age", "state"),
    [
        ("elsewhere", 2**22 + 1, 0, "running"),
        ("elsewhere", os.getpid(), 600, "failed"),
        (socket.gethostname(), 2**22 + 1, 0, "failed"),
    ],
    ids=["heard from", "silent", "gone"],
)
def test_a_job_that_dies_without_a_word_is_noticed(tmp_path, host, pid, age, state):
    note = {"host": host, "pid": pid, "time": time.time() - age, "done": 0, "log": "a.log"}
    attempt.FORMAT.write_json(tmp_path / attempt.NAME, note | {"error": None})
    assert standing(tmp_path / "record.json").state == state


def test_a_live_job_keeps_reporting_its_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(attempt, "PULSE", 0.01)
    with logging_to(None), Attempt(tmp_path / "record.json", None):
        LOG.info("half way", extra={"done": 0.5})
        assert wait_for(lambda: standing(tmp_path / "record.json").done) == 0.5
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(tmp_path, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    with logging_to(tmp_path / "job.log"):
        for step in (1, 2):
            LOG.info("round %d", step, extra={"done": step / 4})
    if terminal:
        assert "\rround 2  50%|" in screen.getvalue()
    else:
        assert screen.getvalue() == "round 1\nround 2\n"
    lines = (tmp_path / "job.log").read_text().splitlines()
    assert [line[20:] for line in lines] == ["round 1", "round 2"]


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_stops_early_causes_no_message(tmp_path, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run(
            [sys.executable, "-m", "fedduet", "status", "table1"],
            cwd=tmp_path,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            stdout=pipe,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert done.returncode == 1 and "Broken pipe" not in done.stderr
