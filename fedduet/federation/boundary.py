"""Checking what a method hands to the loop, since torch would broadcast many a mistake."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fedduet.core.errors import UserError
from fedduet.federation.method import Method, Prediction
from fedduet.federation.state import Message, Replies


def check_message(method: Method[Any], message: object, what: str) -> None:
    name = type(method).__name__
    if not isinstance(message, Mapping):
        raise UserError(f"{name}: {what} is {type(message).__name__}, not a dictionary of tensors.")
    for key, value in message.items():
        if not (isinstance(key, str) and isinstance(value, Tensor)):
            raise UserError(f"{name}: {key!r} in {what} is {type(value).__name__}, not a tensor.")


def check_merge(method: Method[Any], before: Message, after: Message, replies: Replies) -> None:
    """An entry that uploads replace may gain rows, and otherwise keeps its shape."""
    for key in {key for reply in replies.values() for key in reply} & set(before) & set(after):
        old, new = tuple(before[key].shape), tuple(after[key].shape)
        kept = len(old) == len(new) and old[1:] == new[1:] and old[:1] <= new[:1]
        if not kept and before[key].numel() and not re.fullmatch(method.resizes, key):
            raise UserError(
                f"{type(method).__name__}: uploads turned the server's {key!r} from shape {old} "
                f"into {new}. If that is meant, give the class `resizes = {key!r}`."
            )


def check_prediction(method: Method[Any], found: object, images: int, classes: int) -> None:
    name = type(method).__name__
    if not (isinstance(found, tuple) and len(found) == len(Prediction._fields)):
        raise UserError(f"{name}: its predictor returns {type(found).__name__}, not a Prediction.")
    width = found[1].shape[-1]
    expected = {"logits": (images, classes), "image": (images, width), "text": (classes, width)}
    for (field, shape), value in zip(expected.items(), found, strict=False):
        if tuple(value.shape) != shape:
            raise UserError(
                f"{name}: its prediction's {field} has the shape {tuple(value.shape)}, and for "
                f"{images} images and {classes} classes needs {shape}."
            )
