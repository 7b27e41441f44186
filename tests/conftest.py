import os
import shutil
from pathlib import Path

import open_clip
import pytest
import torch

from fedduet.backbone.fetch import save
from fedduet.backbone.pretrain import PREPROCESS
from fedduet.check.world import ARCHITECTURE, tiny_model
from fedduet.core.source_code import ROOT
from tests.trial import World

os.environ["OMP_WAIT_POLICY"] = "passive"  # or the jobs that tests start would spin
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of them would compile the package
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
os.environ["XDG_CACHE_HOME"] = str(ROOT / ".pytest_cache" / "user")


def need(present, reason):
    """Skip a test whose input is absent. CI sets FEDDUET_NO_SKIPS, and so fails instead."""
    if not present:
        (pytest.fail if os.getenv("FEDDUET_NO_SKIPS") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def no_reference_runs(monkeypatch):
    """They would add seconds to each test of a user's method. tests/keep starts them itself."""
    monkeypatch.setattr("fedduet.api.store_reference", lambda job, results: None)


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    present = (folder / "data").is_dir() and (folder / "models" / "mini-clip").is_dir()
    need(present, "needs the dataset samples and mini-clip in ../shared")
    return folder


@pytest.fixture(scope="session")
def pdflatex():
    present = shutil.which("pdflatex") and shutil.which("pdftotext")
    need(present, "needs pdflatex and pdftotext (Debian: texlive-latex-recommended, poppler-utils)")
    return ["pdflatex", "-interaction=nonstopmode", "-halt-on-error"]


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("store"), tiny_model())


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny model")
    save(folder, tiny_model(), ARCHITECTURE, PREPROCESS)
    return folder


@pytest.fixture(scope="session")
def vit_b16():
    torch.manual_seed(0)
    return open_clip.create_model("ViT-B-16-quickgelu")
