"""The reference cases: tiny jobs for every method, source and builder, and their inputs.

A case is a small dictionary that is stored beside its values, so that later code runs the very same
case. For a method it names one of the SCENARIOS, and the settings that differ from the defaults.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import numpy as np
import open_clip
import torch
from PIL import Image
from pydantic import ValidationError

from fedduet.backbone.fetch import save
from fedduet.backbone.pretrain import PREPROCESS
from fedduet.check import stand_ins
from fedduet.core.seeds import derive
from fedduet.data.protocol import AUTHORS_TEMPLATE
from fedduet.federation.settings import AsBefore, MethodSettings, TrainSettings
from fedduet.plugins.declarations import Declaration

Case = dict[str, Any]
ARCHITECTURE = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 48, "layers": 5, "head_width": 24},
    "text_cfg": {"width": 16, "layers": 5, "heads": 2},
}
SCENARIOS: dict[str, dict[str, Any]] = {
    "classes": {"datasets": "./squares", "partitions": "beta0.7", "tasks": 3, "evaluation": "full"},
    "domains": {
        "datasets": "./domains.csv",
        "partitions": "iid",
        "tasks": 2,
        "evaluation": "matched",
        "template": ["a {}.", "{} art"],
    },
    "tasks": {"datasets": "mtil", "partitions": "iid", "tasks": 2, "train_per_class": 3},
    "brief": {
        "datasets": "./classes",
        "partitions": "beta2",
        "tasks": 2,
        "class_order": 3,
        "initial_classes": 4,
        "train_per_class": 4,
    },
    "authors": {"datasets": "cifar100", "partitions": "beta2", "tasks": 2, "protocol": "authors"},
}
SMALL = {
    "rounds": 2, "epochs": 1, "batch_size": 4, "lr": 4e-3, "eps": 1e-2, "gate_epochs": 2,
    "dimension": 32, "repeatable_noise": True, "attraction": 10,
}  # fmt: skip
"""Large steps show a small change. With a large eps and a light attraction, training does not
magnify mere rounding."""
TRAINING = {
    "rounds": 3, "participation": 0.6, "random_crop": True, "epochs": 2, "batch_size": 3,
    "weight_decay": 0.3, "betas": [0.7, 0.9], "warmup_steps": 2, "clip_norm": 0.7,
}  # fmt: skip
STEPS = {"lr": 2e-3, "eps": 1e-3, "batch_size": 2, "warmup_steps": 1, "penalty": 0.3}
"""For a variant. Its schedule shows only over several steps, and its estimates only under a light
penalty. At this eps, a higher rate makes full tuning's values depend on the CPU."""
MOMENTUM = {"optimiser": "sgd", "betas": [0.7, 0.9], "lr": 0.01, "epochs": 4, "warmup_steps": 50}
CHOICES: dict[str, Any] = {
    "layers": ["last2", "last4", "mean0"],
    "epsilon": 50.0,
    "heads": 4,
    "semantic_lr": 2e-3,
}
"""Values for the settings that `_other_values` could not make up."""
DATA_CASES: dict[str, Case] = {
    "capped": {"train_per_class": 2, "test_per_class": 1, "sample": "first"},
    "sampled": {"train_per_class": 1, "test_per_class": 1, "sample": "random"},
}


def method_cases(declaration: Declaration) -> dict[str, Case]:
    """Each setting is away from its default in some case.

    Numbers change all at once. A setting that chooses a path through the code has a case for each
    other path.
    """
    kind = declaration.settings
    fields = kind.model_fields

    def among(settings: Case) -> Case:
        return {name: value for name, value in settings.items() if name in fields}

    small = among(SMALL)
    numbers = _accepted(kind, small, among(TRAINING))
    paths: dict[str, Case] = {}
    for name, field in fields.items():
        if name in TrainSettings.model_fields or name in SMALL:
            continue
        for value in _other_values(name, field.annotation, field.default):
            if type(field.default) in (int, float):
                numbers = _accepted(kind, numbers, {name: value})
            else:
                paths[f"{name}={value}"] = {name: value}

    other_optimiser = {
        "optimiser": "sgd" if kind().model_dump().get("optimiser") != "sgd" else "adamw"
    }
    cases = {
        "defaults": {"scenario": "classes", "settings": small},
        "other numbers": {"scenario": "domains", "settings": numbers},
        "named tasks": {"scenario": "tasks", "settings": _accepted(kind, small, other_optimiser)},
    }
    for name, changes in paths.items():
        settings = _accepted(kind, small, changes)
        if "epsilon" in changes:
            settings["delta"] = 1e-3  # only now is it read
        case = {"scenario": "brief", "settings": settings}
        if settings != small and case not in cases.values():
            cases[name] = case
    for name, variant in declaration.about.variants.items():
        settings = _accepted(kind, _accepted(kind, small, variant), among(STEPS))
        cases[name] = {"scenario": "classes", "settings": settings}
    has_cheap_steps = declaration.about.features and not declaration.about.runs_tower
    if has_cheap_steps and issubclass(kind, TrainSettings):
        cases["momentum"] = {"scenario": "brief", "settings": _accepted(kind, small, MOMENTUM)}
    if declaration.about.authors_template != AUTHORS_TEMPLATE or not declaration.trains:
        cases["authors' protocol"] = {"scenario": "authors", "settings": small}
        for name in ("own_order", "joining"):
            keys = {"schedule": name, "clients": 3, "evaluation": "dealt"}
            cases[name] = {"scenario": "classes", "keys": keys, "settings": small}
    return cases


def as_before(kind: type[MethodSettings]) -> dict[str, Any]:
    """The value of each added setting at which the method computes what it did without it."""
    return {
        name: mark.value
        for name, field in kind.model_fields.items()
        for mark in field.metadata
        if isinstance(mark, AsBefore)
    }


def _other_values(name: str, annotation: Any, default: Any) -> Iterator[Any]:
    if name in CHOICES:
        yield CHOICES[name]
    elif isinstance(default, bool):
        yield not default
    elif get_origin(annotation) is Literal:
        yield from (value for value in get_args(annotation) if value != default)
    elif annotation is float:
        yield round(0.7 * default, 12) if default else 0.3
    elif annotation is int:
        yield max(2, default // 2) if default and default > 2 else (default or 1) + 1
    else:  # an optional or annotated type
        for inner in get_args(annotation):
            if inner is not NoneType and get_origin(annotation) not in (tuple, list, dict):
                yield from _other_values(name, inner, default)


def _accepted(kind: type[MethodSettings], base: Case, changes: Mapping[str, Any]) -> Case:
    """`base` with the `changes`, or without them if the method refuses them."""
    try:
        settings = kind(**base | dict(changes))
    except ValidationError:
        return dict(base)
    return settings.model_dump(mode="json", include={*base, *changes})


def write_inputs(folder: Path) -> None:
    """A random model, and datasets in which no two images, classes or sizes are alike."""
    model = open_clip.CLIP(**ARCHITECTURE)
    for name, parameter in model.named_parameters():  # so that no gain is 1, and no bias is 0
        drawn = torch.from_numpy(derive("reference", name).normal(size=parameter.shape))
        if parameter.ndim > 1:
            parameter.data.copy_(drawn * parameter.shape[-1] ** -0.5 * 0.6)
        else:
            parameter.data.copy_(0.1 * drawn + float(".weight" in name))
    model.logit_scale.data.fill_(2.5)
    colours = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.25, 0.3)}
    save(folder / "model", model, ARCHITECTURE, PREPROCESS | colours)

    stand_ins.own_data(folder)
    names = ("bus", "cat", "lawn_mower", "oak tree", "rose", "sea", "tulip")
    for number, name in enumerate(names):
        pattern = derive("pattern", name).integers(180, size=(4, 4, 3))
        for split, count in (("train", 5 + number), ("test", 15 + number % 2)):  # over 100 to test
            place = folder / "squares" / split / name
            place.mkdir(parents=True)
            for i in range(count):
                pixels = pattern + derive("squares", name, split, i).integers(75, size=(4, 4, 3))
                Image.fromarray(pixels.astype(np.uint8)).resize((12, 12)).save(place / f"{i}.png")

    writers = (stand_ins.cifar100, stand_ins.tiny_imagenet, stand_ins.domainnet)
    for write in (*writers, stand_ins.fine_grained, stand_ins.imagenet_r, stand_ins.cub200):
        write(folder / "archives")
    stand_ins.cifar100_folders(folder / "unpacked")
