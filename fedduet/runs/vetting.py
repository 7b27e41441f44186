"""Trying a user's method on a few images before its first long run, once after each edit."""

import copy
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError

from fedduet.backbone.clip import Backbone
from fedduet.core.compute import Compute
from fedduet.core.errors import UserError
from fedduet.core.files import locked, write_text
from fedduet.core.source_code import digest
from fedduet.data.stream import Task
from fedduet.federation.examples import Images
from fedduet.federation.loop import Federation
from fedduet.federation.method import Setup
from fedduet.federation.repeatability import broken_rule
from fedduet.plugins.own_methods import forget_user_code, import_method
from fedduet.runs.jobs import Run

log = logging.getLogger(__name__)
CLIENTS, IMAGES = 2, 3
"""The clients of the short runs, and the images that each has in a task."""
BRIEF = {"rounds": 2, "epochs": 1, "participation": 1, "repeatable_noise": True}
"""Settings that the short runs take, where the method has them."""


def vet(
    run: Run,
    results: Path,
    setup: Setup,
    tasks: Sequence[Task],
    images_on: Callable[[Backbone], Images],
) -> None:
    """Refuse a method whose result would depend on chance, on the order of clients or on stops.

    The short runs use the run's own backbone and images. They are on one CPU thread, where equal
    work gives equal numbers.
    """
    # A rate or a weight chooses another path through the code only by being zero.
    paths = {name: bool(v) if isinstance(v, float) else v for name, v in run.settings.items()}
    name = digest([run.unit.identity, run.files, paths])[:16]
    passed = results / "store" / "vetted" / name
    with locked(results / "store" / "locks" / name):
        if passed.exists():
            return
        log.info("%s: trying the method on a few images first, once after each edit", run.name)
        try:
            with Compute(threads=1).thread_limit():
                rule = _broken_rule(run, setup, tasks[:2], images_on)
        except Exception as error:  # if that is a fault, the run itself will show it
            log.warning("%s cannot be tried on so few images: %r", run.method, error)
            return
        finally:
            forget_user_code(run.user_code)
        if rule:
            raise UserError(f"{run.method} breaks a rule, so it is not trained: {rule}")
        write_text(passed, "")


def _broken_rule(
    run: Run, setup: Setup, tasks: Sequence[Task], images_on: Callable[[Backbone], Images]
) -> str | None:
    model = copy.deepcopy(setup.backbone.model).cpu()
    store = images_on(setup.backbone).store
    owners, clients = np.full(len(store), -1), min(CLIENTS, setup.clients)
    for task in tasks:
        rows = np.random.default_rng(0).permutation(store.task_rows(task, test=False))
        rows = rows[: CLIENTS * IMAGES]
        owners[rows] = np.arange(len(rows)) % clients

    def start() -> tuple[Federation, Images]:
        forget_user_code(run.user_code)
        module = import_method(run.method, run.user_code)
        settings = module.Settings(**run.settings)
        with suppress(ValidationError):  # its other settings may need more rounds
            shorter = {name: value for name, value in BRIEF.items() if name in run.settings}
            settings = module.Settings(**run.settings | shorter)
        backbone = Backbone(copy.deepcopy(model), torch.device("cpu"))
        small = replace(setup, backbone=backbone, clients=clients)
        federation = Federation(module.METHOD, settings, small, run.partition.seed)
        return federation, images_on(backbone)

    return broken_rule(start, tasks, owners)
