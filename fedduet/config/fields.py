"""The kinds of value that the configuration's keys take."""

import re
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from fedduet.backbone.jobs import MixedPrecision
from fedduet.config.class_order import read_class_order

T = TypeVar("T")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _number(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads yes, no, on and off as these
        raise ValueError("it should be a number")
    return value


def _precision(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:  # which has a fault for each member of the union
        raise ValueError("it should be true, false or always") from None


def _class_order(value: Any) -> Any:
    order = read_class_order(value)
    if isinstance(order, int) and not 0 <= order < 2**32:
        raise ValueError("a seed lies between 0 and 2³² − 1")
    return order


def _template(text: str) -> str:
    if "{}" not in text:  # other projects write {c}, {0} or {classname}
        text = re.sub(r"\{\w+\}", "{}", text)
    if text.count("{}") != 1:
        raise ValueError("it should have {} once, for the class name")
    return text


def _distinct(values: list[T]) -> list[T]:
    if repeated := [value for value in values if values.count(value) > 1]:
        raise ValueError(f"{repeated[0]} is listed twice")
    return values


def _installed(name: str) -> str:
    if not find_spec(name):
        raise ValueError(f"it is not installed: pip install 'fedduet[{name}]'")
    return name


def _words(value: Any) -> Any:
    return value.lower().replace(" ", "").split(",") if isinstance(value, str) else value or []


def _balanced(text: str) -> str:
    bare = re.sub(r"\\.", "", text)
    depths = list(accumulate(({"{": 1, "}": -1}.get(sign, 0) for sign in bare), initial=0))
    if depths[-1] != 0 or min(depths) < 0 or bare.count("$") % 2:
        raise ValueError("its braces or dollar signs do not pair up")
    if "%" in bare:
        raise ValueError(r"LaTeX would drop all that follows its %. Write \%")
    return text


Choices = Annotated[
    list[T],
    Field(min_length=1, max_length=100),
    BeforeValidator(_listed),
    AfterValidator(_distinct),
]
Count = Annotated[int, Field(gt=0), BeforeValidator(_number)]
Few = Annotated[int, Field(gt=0, le=1000), BeforeValidator(_number)]
Seed = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_number)]
ClassOrder = Annotated[
    Seed | tuple[int, ...] | None,
    BeforeValidator(_class_order, json_schema_input_type=str | int | list[int] | None),
]
Template = Annotated[str, AfterValidator(_template)]
Precision = Annotated[MixedPrecision, WrapValidator(_precision)]
Paths = Annotated[list[Path], BeforeValidator(lambda value: _listed(value or []))]
Latex = Annotated[str, AfterValidator(_balanced)]
Boards = Annotated[
    list[Annotated[Literal["tensorboard", "wandb"], AfterValidator(_installed)]],
    BeforeValidator(_words),
    AfterValidator(_distinct),
]
