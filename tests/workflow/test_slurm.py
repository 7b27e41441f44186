"""The SLURM profile against real daemons on loopback: ./run pytest -m slurm, as root."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from fedduet.check import stand_ins
from fedduet.core.source_code import ROOT
from fedduet.federation.record import Record
from fedduet.paper.output import Output
from fedduet.pipeline.cost import estimate
from fedduet.pipeline.plan import Plan
from tests.conftest import need
from tests.project import TABLE, copy_project, edit, store_backbone, values, wait_for

pytestmark = pytest.mark.slurm


@pytest.fixture
def inside(request, tmp_path_factory):
    """The words that run a command in the cluster's namespaces. Its parameter is MinJobAge."""
    tools = all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "ip")))
    need(
        tools and os.geteuid() == 0, "needs root, and slurmctld slurmd slurm-client munge iproute2"
    )
    home = tmp_path_factory.mktemp("cluster")
    # With a process namespace, every daemon and job ends when the script does.
    spaces = ["--net", "--mount", "--uts"]
    command = ["unshare", *spaces, "--pid", "--fork", "--kill-child", "--mount-proc"]
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(
            [*command, "bash", ROOT / "tests" / "cluster.sh", home, str(request.param)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
        ) as daemons,
    ):
        words = ["nsenter", f"--target={daemons.pid}", *spaces]

        def idle():
            assert daemons.poll() is None, (home / "log").read_text()
            started = (home / "state" / "clustername").exists()
            return started and "idle" in subprocess.getoutput(" ".join([*words, "sinfo"]))

        wait_for(idle)
        yield words


def slurm(inside, *words):
    return subprocess.run([*inside, *words], check=True, capture_output=True, text=True).stdout


def submitted(inside):
    lines = slurm(inside, "scontrol", "--oneliner", "show", "job").splitlines()
    return [job for line in lines if (job := dict(re.findall(r"(\S+?)=(\S*)", line)))]


@contextmanager
def grid_running(inside, project, config, *options):
    """Snakemake under the profile. It must succeed once the block is over."""
    quickly = ["--slurm-init-seconds-before-status-checks=2", "--seconds-between-status-checks=2"]
    command = [*inside, f"--wdns={project}", sys.executable, "-m", "snakemake", TABLE, *quickly]
    command += [*options, "--profile", "workflow/profiles/slurm", "--config"]
    command += [f"{key}={value}" for key, value in config.items()]
    with (
        (output := project / "output").open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file) as grid,
    ):
        try:
            yield grid
            assert grid.wait(600) == 0, output.read_text()
        finally:
            grid.kill()


def hold_up(project, *rounds):
    """FedProx waits once in each of these rounds of task 2, while its note is there."""
    with (project / "fedduet/methods/fedprox.py").open("a") as file:
        file.write(HELD_UP.replace("ROUNDS", repr(rounds)))


def held(project, grid, round_):
    """The variables of the job that waits in this round."""
    note = project / f"waiting{round_}"
    wait_for(lambda: note.exists() or grid.poll() is not None, 600)
    assert grid.poll() is None, (project / "output").read_text()
    return json.loads(note.read_text())


def log_of(project):
    (log,) = project.glob("results/logs/train/fedprox/*.log")  # each job starts it anew
    return log.read_text()


@pytest.mark.parametrize("inside", [3600], indirect=True)
def test_partitions_a_retry_and_preemption(inside, tmp_path, tiny_folder):
    project = copy_project(tmp_path)
    stand_ins.cifar100(tmp_path / "data", train=2, test=1)
    profile = project / "workflow/profiles/slurm/config.yaml"
    edit(profile, "# slurm_partition: gpu", "slurm_partition: chosen")
    edit(profile, "# slurm_partition: cpu", "slurm_partition: other")
    edit(profile, "# slurm_account: my_project", "slurm_account: lab")
    # `auto` asks SLURM for a GPU as `cuda` does, and can do without when that is a fake.
    config = {"backbone": f"local-dir:{tiny_folder}", "archives": "data", "verify": "false"}
    config |= {
        "methods": "fedavg,fedprox",
        "datasets": "cifar100",
        "partitions": "iid",
    }
    config |= {"tasks": 2, "seeds": 42, "rounds": 6, "clients": 2, "threads": 3, "device": "auto"}
    config["runs_per_gpu"] = 1
    edit(project / "workflow/rules/resources.smk", "TURNS = 600, 3", "TURNS = 0, 3")  # no groups
    hold_up(project, 2, 4)
    with grid_running(inside, project, config) as grid:
        first = held(project, grid, 2)
        slurm(inside, "scancel", first["SLURM_JOB_ID"])
        held(project, grid, 4)
        assert "resuming after 1 tasks, 2 rounds" in log_of(project)
        # The others finish first, so that one job alone is preempted.
        wait_for(lambda: len(list(project.glob("results/runs/*/*/*/record.json"))) == 1)
        wait_for(lambda: len(slurm(inside, "squeue", "--noheader").splitlines()) == 1)
        urgent = "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true"
        slurm(inside, "sbatch", *urgent)

    assert "preset paper" in (project / "output").read_text()
    assert len(values(project)) == 4
    assert "resuming after 1 tasks, 4 rounds" in log_of(project)
    assert not list(project.glob("results/runs/**/checkpoint.npz"))
    for path in project.glob("results/runs/fed[ap]*/*/*/record.json"):
        record = Record.read(path)
        assert (record.run["settings"]["optimiser"], len(record.exchanges)) == ("adam", 14)
        assert re.fullmatch(r"CPU, [23] threads", record.environment["device"])
    assert first["CUDA_VISIBLE_DEVICES"] in ("0", "1")

    local = config | {"preset": "paper", "archives": tmp_path / "data"}
    runs = Output(Plan(local, tmp_path / "plan"), "table1").jobs.values()
    jobs = [job for job in submitted(inside) if job["Partition"] != "urgent"]
    places = {(job["Partition"], job.get("TresPerNode"), job["Account"]) for job in jobs}
    assert places == {("other", None, "lab"), ("chosen", "gres:gpu:1", "lab")}
    assert sum(int(job["Restarts"]) for job in jobs) == 1  # preemption cost no retry
    rules = [re.match(r"rule_([a-z]+)", job["Comment"])[1] for job in jobs]
    assert rules == ["prepare", "train", "train", "train"]  # the others ran on the submit host
    assert "TresPerNode" not in jobs[0]
    for job, attempt in zip(jobs[1:], (1, 1, 2), strict=True):
        (run,) = (run for run in runs if run.method in job["Comment"])
        hours, minutes, _ = map(int, job["TimeLimit"].split(":"))
        assert 60 * hours + minutes == attempt * estimate.minutes(run)
        assert job["MinMemoryNode"] == f"{attempt * estimate.megabytes(run)}M"
        assert (job["CPUs/Task"], job["TresPerNode"]) == ("3", "gres:gpu:1")


@pytest.mark.parametrize("inside", [3600], indirect=True)
def test_runs_share_one_card_of_a_model_with_a_hyphen(inside, tmp_path, tiny_folder):
    """Each of the first two runs waits for the other, so they must be at work together."""
    project = copy_project(tmp_path)
    store_backbone(project, tiny_folder)
    stand_ins.cifar100(tmp_path / "data", train=2, test=1)
    edit(project / "workflow/profiles/slurm/config.yaml", "# slurm_extra:", "slurm_extra:")
    with (project / "fedduet/methods/fedprox.py").open("a") as file:
        file.write(MEETING)
    config = {"backbone": f"local-dir:{tiny_folder}", "archives": "data", "verify": "false"}
    config |= {"methods": "fedprox", "datasets": "cifar100", "partitions": "iid", "device": "auto"}
    config |= {"tasks": 1, "seeds": "1,2,3", "rounds": 1, "clients": 1, "runs_per_gpu": 2}
    config["threads"] = 1  # within the job, Snakemake counts this machine's real cores
    with grid_running(inside, project, config, "--retries=0"):
        pass

    assert len({note.read_text() for note in project.glob("met*")}) == 1  # one job, and one card
    (group,) = [job for job in submitted(inside) if "prepare" not in job["Comment"]]
    assert (group["TresPerNode"], group["CPUs/Task"]) == ("gres:gpu:a100-80gb:1", "2")
    assert group["NumNodes"] in ("1", "1-1")
    assert len(values(project)) == 2


@pytest.mark.parametrize("inside", [2], indirect=True)
def test_no_answer_the_time_limit_and_forgotten_jobs(inside, tmp_path, tiny_folder, monkeypatch):
    project = copy_project(tmp_path)
    store_backbone(project, tiny_folder)
    (squeue := tmp_path / "squeue").write_text(BUSY.format(tmp_path, shutil.which("squeue")))
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    stand_ins.cifar100(tmp_path / "data", train=2, test=1)
    config = {"backbone": f"local-dir:{tiny_folder}", "archives": "data", "verify": "false"}
    config |= {"methods": "fedprox", "datasets": "cifar100", "partitions": "iid", "device": "cpu"}
    config |= {"tasks": 2, "seeds": 42, "rounds": 6, "clients": 2, "threads": 1, "time_limit": 2}
    hold_up(project, 1, 3, 5)

    @contextmanager
    def unwatched():
        """Snakemake sleeps until SLURM has forgotten what happens in the block."""
        grid.send_signal(signal.SIGSTOP)
        yield
        wait_for(lambda: not submitted(inside))
        grid.send_signal(signal.SIGCONT)

    with grid_running(inside, project, config, "--retries=1") as grid:
        first = held(project, grid, 1)["SLURM_JOB_ID"]  # it waits until its time is up
        held(project, grid, 3)
        assert [(job["JobId"], job["Restarts"]) for job in submitted(inside)] == [(first, "1")]
        assert "resuming after 1 tasks, 1 rounds" in log_of(project)
        with unwatched():
            slurm(inside, "scancel", first)
        retry = held(project, grid, 5)["SLURM_JOB_ID"]
        assert [job["TimeLimit"] for job in submitted(inside)] == ["00:02:00"]
        with unwatched():
            (project / "waiting5").unlink()

    assert re.findall(r"job (\d+) is no longer known", (project / "output").read_text()) == [first]
    assert retry != first
    assert len((project / "unanswered").read_text()) == 6
    assert "resuming after 1 tasks, 3 rounds" in log_of(project)
    assert len(values(project)) == 2


@pytest.mark.parametrize("inside", [3600], indirect=True)
def test_the_doctor_has_slurm_judge_the_profile(inside, tmp_path):
    profile = copy_project(tmp_path) / "workflow/profiles/slurm/config.yaml"
    edit(profile, "# slurm_partition: gpu", "slurm_partition: absent")
    edit(profile, "# slurm_extra:", "slurm_extra:")
    edit(profile, "# slurm_partition: cpu", "slurm_partition: other")
    inside = [*inside, f"--wdns={tmp_path}", "unshare", "--mount-proc"]  # for /proc/self
    command = [*inside, sys.executable, "-m", "fedduet", "doctor"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert re.search(r"ok +SLURM, CPU jobs .*--partition=other", done.stdout)
    assert re.search(r"FAULT +SLURM, training .*invalid partition specified: absent", done.stdout)
    assert done.returncode
    assert "faults in: SLURM, training." in done.stderr, done.stdout
    assert not submitted(inside)


BUSY = """#!/bin/sh
# The first six questions about Snakemake's jobs fail. The plugin asks five times in a row.
if echo "$@" | grep -q -- --name && [ "$(cat {0}/unanswered)" != xxxxxx ]; then
    printf x >> {0}/unanswered
    exit 1
fi
exec {1} "$@"
"""
MEETING = """
import os, pathlib, time

def merge(self, server, replies, turn):
    place = os.environ["SLURM_JOB_ID"], os.environ["CUDA_VISIBLE_DEVICES"]
    pathlib.Path(f"met{os.getpid()}").write_text(str(place))
    due = time.monotonic() + 150
    while len(list(pathlib.Path().glob("met*"))) < 2:
        assert time.monotonic() < due, "no other run shares the card"
        time.sleep(0.2)
    fedavg.FedAvg.merge(self, server, replies, turn)

FedProx.merge = merge
"""
HELD_UP = """
import json, os, pathlib, time

def merge(self, server, replies, turn):
    note = pathlib.Path(f"waiting{turn.round}")
    if turn.task.index and turn.round in ROUNDS and not note.exists():
        kept = {n: v for n, v in os.environ.items() if n.startswith(("SLURM_", "CUDA_"))}
        pathlib.Path("note").write_text(json.dumps(kept))
        pathlib.Path("note").rename(note)
        while note.exists():
            time.sleep(0.2)
    fedavg.FedAvg.merge(self, server, replies, turn)

FedProx.merge = merge
"""
