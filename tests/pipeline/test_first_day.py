import re
import runpy
import shutil
import subprocess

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


def test_slurms_times():
    assert list(map(seconds, ["0:59", "1:00:00", "2-00:01:00"])) == [59, 3600, 172860]


@pytest.mark.process
def test_the_doctor_passes_on_the_demo(tmp_path, capsys):
    main(["doctor", "--results", str(tmp_path), "--config", "preset=demo"])
    assert capsys.readouterr().out.count("logits differ") == 18
