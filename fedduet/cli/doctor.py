"""`fedduet doctor`: what would go wrong on this machine, in a form fit for a bug report."""

import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from snakemake.exceptions import WorkflowError

from fedduet.backbone.device import cards, choose_device, device_name
from fedduet.check.rehearsal import Rehearsal
from fedduet.config.yaml_files import read_yaml
from fedduet.core.errors import UserError
from fedduet.paper.output import Output
from fedduet.pipeline import slurm
from fedduet.pipeline.cost.forecast import Forecast, size_text
from fedduet.pipeline.plan import Plan

PACKAGES = ("fedduet", "torch", "open_clip_torch", "snakemake", "snakemake-executor-plugin-slurm")
SCRATCH_MB = 1000


class Finding(NamedTuple):
    state: str
    """ok, note or FAULT."""
    subject: str
    text: str


def examine(plan: Plan, profile: Path) -> None:
    faults = []
    for findings in (_software(), _computing(plan), _disk(plan), _cluster(plan, profile)):
        for state, subject, text in findings:
            print(f"{state:6}{subject:18}{text}", flush=True)
            if state == "FAULT":
                faults.append(subject)
    if faults:
        raise UserError(f"the doctor found faults in: {', '.join(dict.fromkeys(faults))}.")
    print("No fault found.")


def _software() -> Iterator[Finding]:
    system = f"{platform.platform()}, Python {platform.python_version()}, {os.cpu_count()} cores"
    yield Finding("ok", "system", system)
    yield Finding("ok", "packages", ", ".join(f"{name} {version(name)}" for name in PACKAGES))
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs alone"
    yield Finding("ok", "torch's build", " ".join([build, *torch.cuda.get_arch_list()]))
    yield Finding("ok", "GPUs, driver", "; ".join(cards()) or "none")


def _computing(plan: Plan) -> Iterator[Finding]:
    config = plan.config
    try:
        device = choose_device(config.compute())
    except UserError as error:
        yield Finding("FAULT", "device", str(error))
        return
    with config.compute().thread_limit(), tempfile.TemporaryDirectory() as folder:
        rehearsal = Rehearsal(Path(folder), device, config.mixed_precision, config.compile)
        yield Finding("ok", "device", f"{device_name(device)}, {rehearsal.precision}")
        for method in plan.methods.names:
            try:
                gap = rehearsal.gap(method, plan.methods.user_code(method))
            except Exception as error:
                yield Finding("FAULT", method, f"{type(error).__name__}: {error}")
            else:
                text = f"logits differ from float32 on the CPU by {gap:.2%} of their size"
                if gap <= rehearsal.tolerance:
                    yield Finding("ok", method, text)
                else:
                    cause = "A usual cause is a layer whose first weights are drawn on the GPU"
                    yield Finding("FAULT", method, f"{text}. {cause}")


def _disk(plan: Plan) -> Iterator[Finding]:
    needed = sum(Forecast(list(Output(plan, "report").jobs.values()), plan.results).disk().values())
    places = {
        "store": (plan.results / "store", needed, "all targets need"),
        "$TMPDIR": (
            Path(os.getenv("TMPDIR") or tempfile.gettempdir()),
            SCRATCH_MB,
            "a job may need",
        ),
    }
    for subject, (folder, megabytes, purpose) in places.items():
        try:
            if subject == "store":
                folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            yield Finding("FAULT", subject, f"cannot write in {folder}: {error.strerror}")
        else:
            free = shutil.disk_usage(folder).free / 1e6
            text = f"{size_text(free)} free in {folder}; {purpose} {size_text(megabytes)}"
            yield Finding("ok" if free >= megabytes else "FAULT", subject, text)


def _cluster(plan: Plan, profile: Path) -> Iterator[Finding]:
    """SLURM judges each kind of request itself, and queues nothing."""
    if not shutil.which("sbatch"):
        yield Finding("note", "SLURM", "there is no sbatch, so the profile is not checked")
        return
    if subprocess.run(["sinfo", "--version"], capture_output=True).returncode:
        yield Finding("note", "SLURM", "it is not set up here, so the profile is not checked")
        return
    keys = read_yaml(profile / "config.yaml")
    default, by_rule = _resources(keys.get("default-resources")), keys.get("set-resources")
    training = _resources(_mapping(by_rule).get("train"))
    if plan.config.device == "cuda" or (plan.config.device == "auto" and slurm.has_gpus()):
        training = {"gres": slurm.card_request(training)} | training
    for subject, own in (("SLURM, CPU jobs", {}), ("SLURM, training", training)):
        try:
            resources = default | own | {"runtime": plan.config.time_limit}
            options = slurm.sbatch_options(resources, plan.config.threads)
        except WorkflowError as error:
            advice = f"{profile}/config.yaml shows how to name a GPU"
            yield Finding("FAULT", subject, f"Snakemake's plugin refuses it: {error}. {advice}")
            continue
        command = ["sbatch", "--test-only", *options, "--wrap=true"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        asked = " ".join(options)
        if done.returncode:
            refusal = " ".join(done.stderr.split())
            advice = f"See time_limit, and {profile}/config.yaml"
            yield Finding("FAULT", subject, f"{asked}: {refusal}. {advice}")
        else:
            yield Finding("ok", subject, asked)


def _mapping(entries: Any) -> dict[str, Any]:
    """A profile may also list NAME=VALUE."""
    if isinstance(entries, list):
        return dict(str(entry).partition("=")[::2] for entry in entries)
    return entries or {}


def _resources(entries: Any) -> dict[str, Any]:
    """Snakemake reads a quoted value as a text."""
    texts = {name: str(value).strip("'\"") for name, value in _mapping(entries).items()}
    return {name: int(text) if text.isdigit() else text for name, text in texts.items()}
