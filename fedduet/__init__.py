"""Federated continual learning on CLIP: the methods, runs and tables of the Fed-Duet paper.

A method's author imports from here, as in `from fedduet import About, Method, fit`. Each name is
loaded when it is first used, so that planning never pays for importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedduet.backbone.blocks import Attached
    from fedduet.backbone.tuning import Tuning
    from fedduet.core.errors import UserError
    from fedduet.data.stream import Classes, Task
    from fedduet.federation.examples import Batch, Examples
    from fedduet.federation.method import Exchange, Method, Prediction, Predictor, Setup, Turn
    from fedduet.federation.record import Record
    from fedduet.federation.settings import (
        About,
        AsBefore,
        Between,
        MethodSettings,
        Optimiser,
        Share,
        TrainSettings,
    )
    from fedduet.federation.state import (
        Message,
        Replies,
        State,
        average,
        average_uploads,
        keep,
        restore,
        snapshot,
        to_device,
        under,
        within,
    )
    from fedduet.federation.training import Losses, fit, gradients

_MODULES = {
    "backbone.blocks": "Attached",
    "backbone.tuning": "Tuning",
    "core.errors": "UserError",
    "data.stream": "Classes Task",
    "federation.examples": "Batch Examples",
    "federation.method": "Exchange Method Prediction Predictor Setup Turn",
    "federation.record": "Record",
    "federation.settings": "About AsBefore Between MethodSettings Optimiser Share TrainSettings",
    "federation.state": (
        "Message Replies State average average_uploads keep restore snapshot to_device under within"
    ),
    "federation.training": "Losses fit gradients",
}
HOMES = {name: f"fedduet.{module}" for module, names in _MODULES.items() for name in names.split()}
"""The module that each public name lives in."""


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module 'fedduet' has no attribute {name!r}")
    return getattr(import_module(HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(HOMES)
