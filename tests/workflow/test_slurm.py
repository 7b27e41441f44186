"""The SLURM profile against real daemons on loopback: ./run pytest -m slurm, as root."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from fedduet.core.source_code import ROOT
from fedduet.paper.output import Output
from fedduet.pipeline.cost import work as workload
from fedduet.pipeline.plan import Plan
from fedduet.runs.record import Record
from fedduet.testing import archives
from tests.conftest import need
from tests.project import TABLE, copy_project, edit, values, wait_for

pytestmark = pytest.mark.slurm


@pytest.fixture
def inside(tmp_path_factory):
    """The words that run a command in the cluster's namespaces."""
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
            [*command, "bash", ROOT / "tests" / "cluster.sh", home],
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


def test_a_small_table_through_the_profile(inside, tmp_path, tiny_folder):
    project = copy_project(tmp_path)
    archives.cifar100(tmp_path / "data", train=2, test=1)
    profile = project / "workflow/profiles/slurm/config.yaml"
    edit(profile, "# slurm_partition: gpu", "slurm_partition: chosen")
    edit(profile, "# slurm_partition: cpu", "slurm_partition: other")
    edit(profile, "# slurm_account: my_project", "slurm_account: lab")
    # `auto` asks SLURM for a GPU as `cuda` does, and can do without when that is a fake.
    config = {"backbone": f"local-dir:{tiny_folder}", "archives": "data", "verify": "false"}
    config |= {
        "methods": "fedavg,fedprox,zeroshot,fed_ridge",
        "datasets": "cifar100",
        "partitions": "iid",
    }
    config |= {"tasks": 2, "seeds": 42, "rounds": 6, "clients": 2, "threads": 3, "device": "auto"}
    quickly = ["--slurm-init-seconds-before-status-checks=2", "--seconds-between-status-checks=2"]
    command = [*inside, f"--wdns={project}", sys.executable, "-m", "snakemake", TABLE, *quickly]
    command += ["--profile", "workflow/profiles/slurm", "--config"]

    def slurm(*words):
        return subprocess.run([*inside, *words], check=True, capture_output=True, text=True).stdout

    def submitted():
        lines = slurm("scontrol", "--oneliner", "show", "job").splitlines()
        return [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines]

    # Time for the signal to arrive, and a note of the GPU that each run was given.
    edit(
        project / "fedduet/methods/fedprox.py",
        "METHOD = FedProx",
        "METHOD = FedProx\n" + HELD_UP,
    )
    with (
        (output := tmp_path / "output").open("w") as file,
        subprocess.Popen(
            command + [f"{key}={value}" for key, value in config.items()],
            stdout=file,
            stderr=file,
        ) as grid,
    ):
        try:
            wait_for(lambda: (project / "waiting").exists() or grid.poll() is not None)
            assert grid.poll() is None, output.read_text()
            slurm("scancel", (project / "waiting").read_text())
            wait_for(lambda: (project / "again").exists() or grid.poll() is not None)
            (log,) = project.glob("results/logs/train/fedprox/*.log")  # each job starts it anew
            assert "resuming after 1 tasks, 2 rounds" in log.read_text()
            # The others finish first, so that one job alone is preempted.
            wait_for(lambda: len(list(project.glob("results/runs/*/*/*/record.json"))) == 3)
            wait_for(lambda: len(slurm("squeue", "--noheader").splitlines()) == 1)
            slurm(
                "sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true"
            )
            assert grid.wait(600) == 0, output.read_text()
        finally:
            grid.kill()

    assert "preset paper" in output.read_text()
    assert len(values(project)) == 8
    assert "resuming after 1 tasks, 4 rounds" in log.read_text()
    assert not list(project.glob("results/runs/**/checkpoint.npz"))
    for path in project.glob("results/runs/fed[ap]*/*/*/record.json"):
        record = Record.read(path)
        assert (record.run["settings"]["optimiser"], len(record.exchanges)) == ("adam", 14)
        assert re.fullmatch(r"CPU, [23] threads", record.environment["device"])
    assert (project / "gpu").read_text() in ("0", "1")

    local = config | {"preset": "paper", "archives": tmp_path / "data"}
    run = next(iter(Output(Plan(local, tmp_path / "plan"), "table1").jobs.values()))
    jobs = [job for job in submitted() if job["Partition"] != "urgent"]
    places = {(job["Partition"], job.get("TresPerJob"), job["Account"]) for job in jobs}
    assert places == {("other", None, "lab"), ("chosen", "gres:gpu:1", "lab")}
    assert sum(int(job["Restarts"]) for job in jobs) == 1  # preemption cost no retry
    shared = [job for job in jobs if re.search("cached|features", job["Comment"])]
    assert len(shared) == 2  # the features, and one job for both runs that read them
    jobs = [job for job in jobs if job not in shared]
    rules = [re.match(r"rule_([a-z]+)", job["Comment"])[1] for job in jobs]
    assert rules == ["prepare", "train", "train", "train"]  # the others ran on the submit host
    assert "TresPerJob" not in jobs[0]
    for job, attempt in zip(jobs[1:], (1, 1, 2), strict=True):
        hours, minutes, _ = map(int, job["TimeLimit"].split(":"))
        assert 60 * hours + minutes == attempt * workload.minutes(run)
        assert job["MinMemoryNode"] == f"{attempt * workload.megabytes(run)}M"
        assert (job["CPUs/Task"], job["TresPerJob"]) == ("3", "gres:gpu:1")


HELD_UP = """
import os, pathlib, time

def merge(self, server, replies, turn):
    if (turn.task.index, turn.round) == (1, 2) and not pathlib.Path("waiting").exists():
        pathlib.Path("gpu").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        pathlib.Path("job").write_text(os.environ["SLURM_JOB_ID"])
        pathlib.Path("job").rename("waiting")
        time.sleep(600)
    if (turn.task.index, turn.round) == (1, 4) and not pathlib.Path("again").exists():
        pathlib.Path("again").touch()
        time.sleep(600)
    fedavg.FedAvg.merge(self, server, replies, turn)

FedProx.merge = merge
"""
