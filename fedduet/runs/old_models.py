"""Saved models of versions 1 and 2, in the layout that today's methods read.

FedWeIT and Fed-CPrompt held other entries then. A migrated model predicts as it did.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fedduet.backbone.clip import Backbone
from fedduet.federation.seeding import seeded
from fedduet.federation.state import State, within
from fedduet.runs.saved import SavedClient


def migrate(saved: SavedClient, backbone: Backbone) -> None:
    method, settings = saved.facts["method"], saved.facts["settings"]
    if method == "fed_cprompt" and "head" in saved.message:
        saved.message["head/on_text"] = saved.message.pop("head")
    if method == "fedweit" and "uploaded_rows" in settings:
        del settings["uploaded_rows"]
        if not saved.state:
            saved.state.update(_untrained_fedweit(saved, backbone))
        for layer in ("body", "head"):
            _unpack_layer(layer, saved.state, saved.message, settings["sparsity"])


def _untrained_fedweit(saved: SavedClient, backbone: Backbone) -> State:
    """A client without images held nothing, and predicted with what the run's seed drew."""
    inputs, hidden = (saved.message[f"base/{name}/values"].shape[1] for name in ("body", "head"))
    outputs = saved.facts["settings"]["tokens"] * backbone.text_width
    state: State = {}
    with seeded(torch.device("cpu"), saved.facts["seed"], "start"):
        layers = {"body": nn.Linear(inputs, hidden), "head": nn.Linear(hidden, outputs)}
        for name, layer in layers.items():
            bound = layer.in_features**-0.5
            state |= {
                f"model/{name}.base": layer.weight.detach(),
                f"model/{name}.sparse": layer.weight.detach() / 3,
                f"model/{name}.mask": torch.empty(layer.out_features).uniform_(-bound, bound),
                f"model/{name}.attention": torch.zeros(saved.facts["clients"]),
                f"model/{name}.bias": layer.bias.detach(),
            }
    return state


def _unpack_layer(layer: str, state: State, message: State, threshold: float) -> None:
    """The download had some rows of the base, knowledge was packed, and A had a threshold."""
    rows, values = (message.pop(f"base/{layer}/{part}") for part in ("rows", "values"))
    base = state[f"model/{layer}.base"].index_copy(0, rows, values)
    state[f"model/{layer}.base"] = base
    state[f"model/{layer}.sparse"] = F.hardshrink(state[f"model/{layer}.sparse"], threshold)
    for peer in {name.partition("/")[0] for name in within(f"knowledge/{layer}", state)}:
        name = f"knowledge/{layer}/{peer}"
        bits = np.unpackbits(state.pop(f"{name}/bits").numpy(), count=base.numel())
        places = torch.from_numpy(bits).view(base.shape).bool()
        state[name] = torch.zeros_like(base).masked_scatter(places, state.pop(f"{name}/values"))
