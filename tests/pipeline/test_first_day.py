import re
import runpy
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch

from fedduet.backbone import device
from fedduet.cli import main
from fedduet.core.errors import UserError
from fedduet.core.source_code import ROOT
from fedduet.pipeline.conda import with_torch
from fedduet.pipeline.time_limit import seconds


def test_a_gpu_that_torch_cannot_use_is_an_error_with_a_remedy(monkeypatch):
    monkeypatch.delenv(device.VARIABLE, raising=False)
    monkeypatch.setattr(device, "cards", lambda: ["Tesla V100, 535.1"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=r"Tesla V100, 535\.1.*FEDDUET_TORCH=cu126"):
        device.choose_device()


def test_the_conda_environment_takes_another_build(tmp_path):
    assert with_torch("cu126", tmp_path).read_text().count("+cu126") == 2
    assert with_torch("default", tmp_path) == ROOT / "envs" / "environment.yaml"


def test_run_installs_the_chosen_build_once_and_remembers_it(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "envs", tmp_path / "envs")
    for name in ("run", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv").mkdir()
    install = runpy.run_path(tmp_path / "run")["install"]

    def commands(build):
        found = []
        monkeypatch.setenv("FEDDUET_TORCH", build)
        monkeypatch.setattr(subprocess, "call", lambda words, **_: found.append(" ".join(words)))
        install()
        return "\n".join(found)

    assert re.search(r"whl/cu126 torch==\S+\+cu126 torchvision==\S+\+cu126\n", commands("cu126"))
    assert commands("cu126") == commands("") == ""
    assert "uninstall --yes torch torchvision" in commands("default")
    with pytest.raises(SystemExit, match="FEDDUET_TORCH is 'cuda'"):
        commands("cuda")


@pytest.mark.parametrize(
    ("python", "library", "machine", "cause"),
    [
        ((3, 14), ("glibc", "2.36"), ("Linux", "x86_64"), "Python 3.11 to 3.13"),
        ((3, 12), ("glibc", "2.17"), ("Linux", "x86_64"), "glibc 2.28.*has 2.17"),
        ((3, 12), ("", ""), ("Darwin", "x86_64"), "Intel Macs"),
        ((3, 13), ("", ""), ("Darwin", "arm64"), "^$"),
        ((3, 11), ("glibc", "2.28"), ("Linux", "x86_64"), "^$"),
    ],
)
def test_run_names_a_system_on_which_the_pins_cannot_install(python, library, machine, cause):
    unsupported = runpy.run_path(ROOT / "run")["unsupported"]
    unsupported.__globals__["sys"] = SimpleNamespace(version_info=python)
    unsupported.__globals__["platform"] = SimpleNamespace(
        libc_ver=lambda: library, system=lambda: machine[0], machine=lambda: machine[1]
    )
    assert re.search(cause, unsupported())


def test_slurms_times():
    assert list(map(seconds, ["0:59", "1:00:00", "2-00:01:00"])) == [59, 3600, 172860]


@pytest.mark.process
def test_the_doctor_passes_on_the_demo(tmp_path, capsys):
    main(["doctor", "--results", str(tmp_path), "--config", "preset=demo"])
    assert capsys.readouterr().out.count("logits differ") == 18
