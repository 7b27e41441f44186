import itertools
import json
import os
import shutil
from pathlib import Path

import open_clip
import pytest
import torch

from fedduet.backbone.fetch import save
from fedduet.backbone.pretrain import PREPROCESS
from fedduet.own_methods import mount
from fedduet.source_code import ROOT
from tests.world import ARCHITECTURE, World, tiny_model

# Tests run side by side, and more threads only slow the tiny models down.
torch.set_num_threads(1)
os.environ["OMP_WAIT_POLICY"] = "passive"  # or the jobs that tests start would spin


def pytest_addoption(parser):
    """These carry the arguments of `fedduet check`."""
    parser.addoption("--method", type=Path, help="test only the method in this file")
    parser.addoption("--public", default="", help="its clients' entries that may be sent")
    parser.addoption("--learn-with", type=json.loads, default={}, help="its settings, as JSON")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    config.own_methods = mount(filter(None, [config.getoption("method")]))


def pytest_collection_modifyitems(config, items):
    if config.own_methods:
        methods = (getattr(item, "callspec", None) and item.callspec.params for item in items)
        kept = [own and own.get("method") in config.own_methods for own in methods]
        items[:] = itertools.compress(items, kept)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def need(present, reason):
    """Skip a test whose input is absent. CI sets FEDDUET_NO_SKIPS, and so fails instead."""
    if not present:
        (pytest.fail if os.getenv("FEDDUET_NO_SKIPS") else pytest.skip)(reason)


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
