"""A pytest plugin with the tiny world, and the options that carry `fedduet check`'s arguments."""

import gc
import json
from pathlib import Path

import pytest
import torch

from fedduet.backbone.device import peak_memory
from fedduet.check.world import World, tiny_model
from fedduet.core.memory import collect_seldom, keep_freed_memory
from fedduet.federation.settings import TrainSettings
from fedduet.plugins.own_methods import import_method
from fedduet.plugins.registry import Methods, method_names


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--method", type=Path, help="test only the method in this file")
    parser.addoption("--public", default="", help="its clients' entries that may be sent")
    parser.addoption("--learn-with", type=json.loads, default={}, help="its settings, as JSON")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    config.addinivalue_line("markers", "every_method(gradient): runs for each method, or some")
    config.addinivalue_line("markers", "memory: needs the memory that a client adds on a CPU")
    keep_freed_memory()
    collect_seldom()
    gc.freeze()  # what torch has imported is no garbage
    torch.set_num_threads(1)  # more only slow the tiny models down


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("every_method"):
        file = metafunc.config.getoption("method")
        names = method_names()
        if file:
            methods = Methods([file])
            names = list(methods.files)
            import_method(names[0], methods.user_code(names[0]))
        only_gradient = marker.kwargs.get("gradient")
        metafunc.parametrize("method", [n for n in names if uses_gradients(n) or not only_gradient])


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def uses_gradients(method: str) -> bool:
    return issubclass(import_method(method).Settings, TrainSettings)


@pytest.fixture(autouse=True)
def unmeasured_memory(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """To measure a client on a CPU, the loop first hands all freed memory back to the system.

    That takes a fifth of a tiny run's time, so only tests with the marker `memory` or `gpu` do it.
    """
    if not any(marker.name in ("memory", "gpu") for marker in request.node.iter_markers()):
        monkeypatch.setattr("fedduet.federation.loop.reset_peak_memory", peak_memory)


@pytest.fixture(scope="session")
def world(tmp_path_factory: pytest.TempPathFactory) -> World:
    return World(tmp_path_factory.mktemp("store"), tiny_model())
