"""Sharing GPUs among jobs, and what a job asks of SLURM."""

import asyncio
import logging
import os
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import snakemake_executor_plugin_slurm as plugin
import torch
from snakemake.exceptions import WorkflowError

from fedduet.core.compute import Compute
from fedduet.core.errors import UserError
from fedduet.pipeline import gpus, lost_jobs, slurm, worker
from tests.project import wait_for


@pytest.fixture
def two_cards(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-a1")


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Puts a shell script in the place of a program."""

    def write(name, script):
        (tool := tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        tool.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return write


def test_jobs_take_the_emptiest_card_and_wait_in_turn_for_room(two_cards, caplog):
    caplog.set_level(logging.INFO, "fedduet")
    taken = []

    def job(among):
        with gpus.claim_gpu(among) as place:
            taken.append((among, place))

    with ExitStack() as first, ExitStack() as second:
        held = [cards.enter_context(gpus.claim_gpu(3)) for cards in (first, second) * 2]
        assert held == [0, 1, 0, 1]
        (alone := threading.Thread(target=job, args=(1,))).start()
        wait_for(lambda: "Waiting for room" in caplog.text)
        (small := threading.Thread(target=job, args=(3,))).start()
        small.join(0.3)
        assert taken == []  # a third would fit, but it may not pass the job that waits
        second.close()
        alone.join()
        small.join()
    assert (1, 1) in taken
    assert len(taken) == 2


@pytest.mark.parametrize(
    ("message", "among", "shares"),
    [
        ("CUDA out of memory. Tried to allocate 20 MiB", 4, [250, 1000]),
        ("CUBLAS_STATUS_ALLOC_FAILED", 2, [500, 1000]),
        ("CUDA out of memory", 1, [1000]),
        ("a shape is wrong", 4, [250]),
    ],
)
def test_a_run_without_enough_memory_is_tried_once_more_alone(
    two_cards, tmp_path, monkeypatch, message, among, shares
):
    held = []

    def ensure(*_):
        held.append(sum(map(gpus._taken, tmp_path.glob("*/card-*"))))
        raise torch.OutOfMemoryError(message)

    monkeypatch.setattr(worker, "ensure", ensure)
    with pytest.raises(torch.OutOfMemoryError):
        worker._on_a_gpu(None, tmp_path, Compute(), None, among)
    assert held == shares


def test_the_visible_gpus_are_the_environments_or_else_the_drivers(command, monkeypatch):
    command("nvidia-smi", "echo 0; echo 1; echo 2")
    assert gpus.visible() == ["0", "1", "2"]
    for value, expected in (("2, 0", ["2", "0"]), ("", []), ("-1", [])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
        assert gpus.visible() == expected


@pytest.mark.parametrize(
    ("second", "visible", "megabytes"),
    [
        ("16000 MiB, Default", "0,1", 16777),
        ("16000 MiB, Exclusive_Process", "0,1", 0),
        ("[N/A], Default", "0,1", 0),
        ("16000 MiB, Default", "MIG-1", 0),
    ],
)
def test_a_cards_memory_counts_only_if_it_can_be_shared(
    command, monkeypatch, second, visible, megabytes
):
    command("nvidia-smi", f"echo '81559 MiB, Default'; echo '{second}'")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert int(gpus.memory_mb()) == megabytes


@pytest.mark.parametrize(
    ("profile", "asked"),
    [
        ({}, "--gres=gpu:1"),
        ({"gres": "gpu:a100:1"}, "--gres=gpu:a100:1"),
        ({"slurm_extra": "--gpus-per-node=a100-80gb:1"}, "--gpus-per-node=a100-80gb:1"),
        ({"gpu_model": "a100"}, "--gpus=a100:1"),
        ({"slurm_extra": "--exclusive"}, "--gres=gpu:1"),
    ],
)
def test_each_recipe_makes_the_plugin_ask_for_one_gpu_once(profile, asked):
    options = slurm.sbatch_options({"gres": slurm.card_request(profile)} | profile, 4)
    assert [option for option in options if "gpu" in option] == [asked]


def test_the_doctor_meets_the_plugins_refusal_of_a_hyphen():
    with pytest.raises(WorkflowError, match="Invalid GPU model"):
        slurm.sbatch_options({"gpu_model": "a100-80gb"}, 4)


@pytest.mark.parametrize(("listed", "has"), [("(null)", False), ("gpu:a100:4", True)])
def test_a_cluster_is_asked_whether_it_has_gpus(command, listed, has):
    command("sinfo", f"echo '(null)'; echo '{listed}'")
    assert slurm.has_gpus.__wrapped__() == has


def test_an_unknown_version_of_the_plugin_is_refused(monkeypatch):
    monkeypatch.setattr(lost_jobs, "version", lambda _: "3.0.0")
    with pytest.raises(UserError, match=r"at version 3\.0\.0.*pip install"):
        lost_jobs.watch_for_lost_jobs.__wrapped__()


def test_a_job_on_a_named_cluster_is_looked_for_there(command, monkeypatch):
    command("squeue", 'case "$*" in *--clusters=far*) echo "CLUSTER: far"; echo "7|RUNNING";; esac')
    seen = []

    async def plugins_check(executor, jobs):
        seen.append((await plugin.query_job_status("squeue", logging.getLogger()))[0])
        for job in jobs:
            yield job

    monkeypatch.setattr(plugin.Executor, "check_active_jobs", plugins_check)
    for name in ("query_job_status", "get_min_job_age"):  # so that they are put back
        monkeypatch.setattr(plugin, name, getattr(plugin, name))
    lost_jobs.watch_for_lost_jobs.__wrapped__()
    executor = SimpleNamespace(run_uuid="grid", get_status_command=lambda: "squeue")
    job = SimpleNamespace(external_jobid="7", job=SimpleNamespace(resources={"clusters": "far"}))

    async def waiting():
        return [each async for each in plugin.Executor.check_active_jobs(executor, [job])]

    assert [asyncio.run(waiting()) for _ in range(3)] == [[job]] * 3
    assert seen == [{"7": "RUNNING"}] * 3
