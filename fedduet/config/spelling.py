"""Reading a configuration as people write it: `Fed-Duet`, `CIFAR-100`, `β=0.1`, `a,b`."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from fedduet.core.errors import UserError
from fedduet.core.source_code import submodules
from fedduet.data.source import PACKAGE, source
from fedduet.federation.settings import MethodSettings
from fedduet.plugins.registry import Methods

FREE_TEXT = ("caption", "caption_latex", "split_column")


def tidied(config: Mapping[str, Any]) -> dict[str, Any]:
    """As much of `respelt` as can be done before the user's own methods are known."""
    tidy = _nulls(config)
    for key in (
        "preset",
        "device",
        "optimisers",
        "evaluation",
        "sample",
        "mixed_precision",
        "comparison_note",
    ):
        if key in tidy:
            tidy[key] = _lower(tidy[key])
    files = tidy.get("own_methods")
    if isinstance(files, str):
        tidy["own_methods"] = [file.strip() for file in files.split(",")]
    return tidy


def respelt(config: Mapping[str, Any], methods: Methods) -> dict[str, Any]:
    """With the project's own names. What cannot be read is left for validation to refuse."""
    config = _lists(tidied(config), methods)
    if "experiments" in config and isinstance(experiments := config["experiments"] or {}, Mapping):
        config["experiments"] = {
            name: _lists(dict(keys), methods) if isinstance(keys, Mapping) else keys
            for name, keys in experiments.items()
        }
    if "tuning" in config and isinstance(tuning := config["tuning"] or {}, Mapping):
        config["tuning"] = _lists(dict(tuning), methods)
    if isinstance(config.get("ours"), str):
        config["ours"] = row_name(config["ours"].strip(), methods)
    settings = config.get("settings", {}) or {}
    if isinstance(settings, Mapping):
        named: dict[str, Any] = {
            row_name(str(name), methods): {} if keys in (None, "", "null") else keys
            for name, keys in settings.items()
        }
        if len(named) < len(settings):
            raise UserError(
                f"settings: one method is listed twice in {', '.join(map(str, settings))}."
            )
        config["settings"] = named
    return config


def respelt_settings(kind: type[MethodSettings], values: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that chooses among words takes them in any case, and `null` where it may."""
    spelt = dict(values)
    for name, field in kind.model_fields.items():
        text = spelt.get(name)
        if isinstance(text, str):
            words = _words(field.annotation)
            alike = (word for word in words if word.lower() == text.lower())
            spelt[name] = text if text in words else next(alike, text)
            if (
                spelt[name] in ("null", "None")
                and text not in words
                and _may_be_null(field.annotation)
            ):
                spelt[name] = None
    return spelt


def _may_be_null(annotation: Any) -> bool:
    return annotation in (None, NoneType, Any) or any(map(_may_be_null, get_args(annotation)))


def _words(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [word for word in get_args(annotation) if isinstance(word, str)]
    return [word for inner in get_args(annotation) for word in _words(inner)]


def _lists(config: dict[str, Any], methods: Methods) -> dict[str, Any]:
    lists: dict[str, Callable[[str], str]] = {
        "methods": lambda text: row_name(text, methods),
        "datasets": dataset_name,
        "partitions": _partition,
        "tasks": str,
        "seeds": str,
    }
    for key, spell in lists.items():
        text = config.get(key)
        if isinstance(text, str | Path):
            config[key] = [text] if key == "datasets" and is_there(text) else str(text).split(",")
        items = config.get(key)
        if isinstance(items, list | tuple):
            config[key] = [spell(str(i).strip()) if isinstance(i, str | Path) else i for i in items]
    if isinstance(config.get("retained_on"), str):
        config["retained_on"] = dataset_name(config["retained_on"].strip())
    return config


def row_name(text: str, methods: Methods) -> str:
    method, colon, variant = text.partition(":")
    if (method := method_name(method, methods)) in methods.names:
        variant = _match(variant, methods.variants(method), str)
    return method + colon + variant


def method_name(text: str, methods: Methods) -> str:
    return _match(text, methods.names, methods.label)


def dataset_name(text: str) -> str:
    """A path stays one, even to a folder that is named after a known dataset."""
    return text if "/" in text else _match(text, submodules(PACKAGE), lambda n: source(n).label)


def is_there(path: str | Path) -> bool:
    try:
        return path != "" and Path(path).expanduser().exists()
    except (OSError, RuntimeError):  # too long for a path, or of an unknown user
        return False


def _match(text: str, names: Iterable[str], label: Callable[[str], str]) -> str:
    """The one name, or else the one label, that equals `text` but for case and punctuation."""
    if text in names:
        return text
    for spelling in (str, label):
        found = [name for name in names if _bare(spelling(name)) == _bare(text)]
        if len(found) == 1:
            return found[0]
    return text


def _bare(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


def _partition(text: str) -> str:
    text = re.sub(r"^classes[\s=_]*", "classes", text.lower())
    return re.sub(r"^(?:beta|β)[\s=_]*", "beta", text)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _nulls(config: Mapping[str, Any]) -> dict[str, Any]:
    """Snakemake's --config leaves `null` a string. Where any text is valid, it stays text."""
    found: dict[str, Any] = {}
    for key, value in config.items():
        if key in ("settings", "class_names") and isinstance(value, Mapping):
            found[key] = value  # `respelt_settings` knows which settings may be null
        elif isinstance(value, Mapping):
            found[key] = _nulls(value)
        elif value == "null" or (value == "None" and key not in FREE_TEXT):
            found[key] = None
        else:
            found[key] = value
    return found
