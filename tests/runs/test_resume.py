"""Runs that are killed, stopped, or left with damaged files or no room."""

import errno
import math
import multiprocessing
import pickle
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from fedduet.core.errors import Damaged, Stopped, UserError
from fedduet.federation.loop import Federation
from fedduet.federation.record import ARRAYS, FORMAT, Record
from fedduet.paper.output import Output
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from fedduet.plugins.registry import method_names
from fedduet.runs import checkpoint
from fedduet.runs.checkpoint import Checkpoint, Checkpointer
from fedduet.runs.jobs import CHECKPOINT
from tests import fakes
from tests.interrupted import build_and_signal


@pytest.fixture(scope="module")
def plan(tiny_folder, tmp_path_factory):
    config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 1, "test_per_class": 1}
    settings = {"moafcl": {"gate_epochs": 3}, "fedduet": {"dispatched": 2}}
    config |= {"rounds": 3, "clients": 3, "participation": 0.67, "settings": settings}
    return Plan(config, tmp_path_factory.mktemp("results"))


def prepared(plan, method, seed=0):
    run = plan.run(method, "digit_domains", "beta0.5", 2, seed)
    for job in run.inputs():
        ensure(job, plan.results)
    shutil.rmtree(folder := run.output(plan.results).parent, ignore_errors=True)
    return run, folder


def apart(*arguments):
    """The exit code of a process that starts with torch already imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.interrupted"])
    process = context.Process(target=build_and_signal, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def outcome(folder):
    record = Record.read(folder / "record.json")
    arrays = {name: v.tobytes() for name, v in FORMAT.read_arrays(folder / ARRAYS).items()}
    return record.counts, record.exchanges, arrays


@pytest.mark.parametrize("method", [*method_names(), "fedduet:released"])
@pytest.mark.process
def test_a_killed_run_resumes_to_the_same_result(plan, method):
    run, folder = prepared(plan, method)
    assert apart(run, plan.results) == 0
    alone = outcome(folder)
    shutil.rmtree(folder)

    # Within the first task, and within the second after its stage switch; or between the two.
    rounds = "rounds" in run.settings
    for task, round_ in [(0, 1), (1, 2)] if rounds else [(1, 0)]:
        assert apart(run, plan.results, signal.SIGKILL, (task, round_)) == -signal.SIGKILL
        saved = Checkpoint.read(folder / CHECKPOINT)
        assert (saved.task, saved.rounds) == (task, round_)
        assert not run.output(plan.results).exists()
    (folder / ".checkpoint.npz.0123.part").write_text("as a kill during a save leaves it")
    # If it started again from the beginning, it would be killed.
    assert apart(run, plan.results, signal.SIGKILL, (0, 1)) == 0
    assert outcome(folder) == alone
    assert {path.name for path in folder.iterdir()} == {"record.json", ARRAYS}


@pytest.mark.process
def test_sigterm_saves_the_round_that_was_not_worth_saving(plan):
    run, folder = prepared(plan, "fedclip")
    for number, expected in ((signal.SIGKILL, (0, 0)), (signal.SIGTERM, (1, 2))):
        assert apart(run, plan.results, number, (1, 2), 1e-9) != 0
        saved = Checkpoint.read(folder / CHECKPOINT)
        assert (saved.task, saved.rounds) == expected


@pytest.mark.process
def test_a_cut_checkpoint_is_named_and_the_run_starts_again(plan, caplog):
    run, folder = prepared(plan, "fedclip")
    run.build(plan.results)
    alone = outcome(folder)
    shutil.rmtree(folder)
    apart(run, plan.results, signal.SIGKILL, (1, 1))
    (path := folder / CHECKPOINT).write_bytes(path.read_bytes()[:-100])
    run.build(plan.results)
    assert f"{path} is damaged" in caplog.text
    assert outcome(folder) == alone


@pytest.mark.parametrize("method", [*method_names(), "fedduet:released"])
def test_a_run_that_is_stopped_after_every_client_ends_as_one_left_alone(plan, method, monkeypatch):
    run, folder = prepared(plan.varied({"rounds": 2}), method)
    run.build(plan.results)
    alone, offer, stops = outcome(folder), Checkpointer.offer, []
    shutil.rmtree(folder)

    def save_and_stop(checkpointer, saved):
        offer(checkpointer, saved)
        if any(owner.startswith("upload/") for owner in saved.states):
            stops.append(saved.task)
            raise Stopped

    monkeypatch.setattr(checkpoint, "OVERHEAD", math.inf)
    monkeypatch.setattr(Checkpointer, "offer", save_and_stop)
    turns = sum(len(entry["clients"]) for entry in alone[1] if entry["exchange"] != "deploy")
    for _ in range(turns):
        with pytest.raises(Stopped):
            run.build(plan.results)
    run.build(plan.results)
    assert len(stops) == turns
    assert outcome(folder) == alone


@pytest.mark.parametrize("method", ["fedduet", "fed_ewc"])
def test_ever_longer_runs_together_cost_one_run(plan, method, monkeypatch):
    stops = [(1, 1), (1, None), (2, 2), (None, None)]
    plans = [plan.varied({"stop_after_task": t, "stop_after_round": r}) for t, r in stops]
    runs, alone = [], []
    for each in reversed(plans):  # the longest first, so that none can go on from another
        run, folder = prepared(each, method, seed=1)
        run.build(plan.results)
        runs.insert(0, run)
        alone.insert(0, outcome(folder))
        shutil.rmtree(folder)
    shutil.rmtree(plan.results / "store/stopped")

    trained, exchange = [], Federation._exchange

    def noting(self, kind, task, round_, *rest):
        if kind.name == "round":
            trained.append((task.index, round_))
        return exchange(self, kind, task, round_, *rest)

    monkeypatch.setattr(Federation, "_exchange", noting)
    for run, expected in zip(runs, alone, strict=True):
        run.build(plan.results)
        assert outcome(run.output(plan.results).parent) == expected
        assert len(list(plan.results.glob("store/stopped/*/*"))) == bool(run.stop_after_task)
    assert trained == [(task, round_) for task in (0, 1) for round_ in (0, 1, 2)]


@pytest.mark.parametrize("stop", [2, None])
def test_tables_19_and_20_read_the_first_task_of_a_longer_run(tmp_path, stop):
    config = {"methods": "fedduet", "partitions": "iid"}
    longer = fakes.finish(Output(Plan(config | {"stop_after_task": stop}, tmp_path), "table1"))
    for name in ("table19", "table20"):
        output = Output(Plan(config, tmp_path), name)
        assert list(output.jobs) == list(longer.jobs)
        output.publish()


def test_a_checkpoint_keeps_types_and_stores_a_shared_tensor_once(tmp_path):
    shared, half = torch.rand(100_000), torch.tensor([1.5], dtype=torch.bfloat16)
    states = {f"held/{i}": {"w": shared} for i in range(50)} | {"server": {"half": half}}
    Checkpoint(1, 2, states, {}, {}).write(path := tmp_path / CHECKPOINT)
    assert path.stat().st_size < 1.1 * shared.nbytes
    read = Checkpoint.read(path).states
    assert read["held/0"]["w"] is read["held/49"]["w"]
    torch.testing.assert_close(read, states, rtol=0, atol=0)


def test_a_state_that_was_overwritten_since_its_round_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "OVERHEAD", 1e-9)
    weights = torch.zeros(2)
    with pytest.raises(Stopped), Checkpointer(tmp_path / CHECKPOINT) as checkpointer:
        for rounds in (1, 2):
            checkpointer.offer(Checkpoint(0, rounds, {"server": {"w": weights}}, {}, {}))
        weights += 1
        raise Stopped
    assert checkpointer.latest().rounds == 1


def test_no_pickle_is_loaded_from_a_checkpoint_or_a_result(tmp_path):
    class Mischief:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "ran",)

    (plain := tmp_path / "plain.npz").write_bytes(pickle.dumps(Mischief()))
    checkpoint.FORMAT.write_arrays(inside := tmp_path / "in.npz", {"index": np.array(Mischief())})
    for path in (plain, inside):
        for read in (Checkpoint.read, checkpoint.FORMAT.read_arrays):
            with pytest.raises(Damaged):
                read(path)
    assert not (tmp_path / "ran").exists()


@contextmanager
def room_for(size):
    """No file can grow beyond `size`, and writes fail as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_leaves_no_job_looking_finished(plan, tmp_path):
    run = plan.run("fedclip", "digit_domains", "iid", 2, 0)
    for job in (run.data, run.weights, run.partition, run.features, run):
        with pytest.raises(OSError) as caught, room_for(500):
            job.build(tmp_path)
        assert caught.value.errno == errno.EFBIG
        assert caught.value.filename.startswith(str(tmp_path))
        assert not list(job.output(tmp_path).parent.glob("*"))
        job.build(tmp_path)


def test_a_full_disk_leaves_all_of_the_last_table(tmp_path):
    first = fakes.finish(Output(Plan({"methods": "zeroshot"}, tmp_path), "table1"))
    first.publish()
    second = fakes.finish(Output(Plan({"tasks": [2, 3, 4, 5]}, tmp_path), "table1"))
    before = {path: path.read_bytes() for path in tmp_path.rglob("table1.*")}
    with pytest.raises(OSError), room_for(9000):  # enough for its .tex, not for its .csv
        second.publish()
    assert {path: path.read_bytes() for path in tmp_path.rglob("table1.*")} == before


def test_a_diverging_run_fails_and_leaves_no_record(tiny_folder, plan):
    config = plan.given | {"settings": {"fedavg": {"lr": 1e30, "batch_size": 2}}}
    run, _ = prepared(Plan(config, plan.results), "fedavg")
    with pytest.raises(UserError, match=r"diverged in task 1, round 1, on client \d"):
        run.build(plan.results)
    assert not run.output(plan.results).exists()
