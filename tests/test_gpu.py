"""What only a real GPU can show. The method suite has the checks that users' methods get too."""

import traceback
import warnings
from collections import Counter

import pytest
import torch

from fedduet.check.plugin import uses_gradients
from fedduet.check.rehearsal import Rehearsal
from fedduet.core.compute import Compute
from fedduet.core.errors import Stopped
from fedduet.core.source_code import ROOT
from fedduet.federation.record import Record
from fedduet.pipeline.builder import ensure
from fedduet.pipeline.plan import Plan
from fedduet.plugins.own_methods import import_method
from fedduet.plugins.registry import method_names
from fedduet.runs.jobs import CHECKPOINT
from fedduet.runs.train import Training

pytestmark = pytest.mark.gpu
ROWS = [*method_names(), "fedduet:released"]
PACKAGE = str(ROOT / "fedduet")


@pytest.fixture(scope="module")
def plan(tiny_folder, tmp_path_factory):
    config = {"backbone": f"local-dir:{tiny_folder}", "train_per_class": 2, "test_per_class": 1}
    config |= {"rounds": 2, "clients": 2, "settings": {"moafcl": {"gate_epochs": 3}}}
    return Plan(config, tmp_path_factory.mktemp("results"))


@pytest.mark.parametrize("row", ROWS)
def test_a_run_is_stopped_resumed_and_recorded(plan, row, monkeypatch):
    run, learn, begun = plan.run(row, "digit_domains", "iid", 2, 0), Training.learn, []

    def stopping_once(training, task, rounds_done):
        begun.append(task.index)
        if begun == [0, 1]:
            raise Stopped("between the tasks")
        learn(training, task, rounds_done)

    monkeypatch.setattr(Training, "learn", stopping_once)
    with pytest.raises(Stopped):
        ensure(run, plan.results, Compute("cuda"))
    assert run.output(plan.results).with_name(CHECKPOINT).exists()
    record = Record.read(ensure(run, plan.results, Compute("cuda")))
    assert begun == [0, 1, 1]
    assert record.environment["device"] == torch.cuda.get_device_name()
    assert record.environment["precision"] in ("bfloat16", "float16")
    assert record.memory["kind"] == "cuda allocator"


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    return Rehearsal(tmp_path_factory.mktemp("store"), torch.device("cuda"), True, False)


@pytest.mark.parametrize("method", method_names())
def test_a_round_agrees_with_the_cpu_as_the_doctor_demands(rehearsal, method):
    assert 0 < rehearsal.gap(method, {}) <= rehearsal.tolerance


def waits(work):
    """How often each line of the package makes the host wait, as CUDA's own checks report it."""
    found = Counter()

    def note(message, *_):
        if "called a synchronizing" in str(message):
            *_, frame = (f for f in traceback.extract_stack() if PACKAGE in f.filename)
            found[f"{frame.filename}:{frame.lineno}"] += 1

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return found


@pytest.mark.parametrize("row", [row for row in ROWS if uses_gradients(row.partition(":")[0])])
def test_no_step_makes_the_host_wait(world, row):
    method, _, variant = row.partition(":")
    settings = import_method(method).ABOUT.variants.get(variant, {})

    def counted(batch_size):
        trial = world.trial(method, (12,), device="cuda", **settings, batch_size=batch_size)
        return waits(lambda: trial.learn(2))

    few_steps, more_steps = counted(12), counted(3)
    assert few_steps
    assert not more_steps - few_steps
