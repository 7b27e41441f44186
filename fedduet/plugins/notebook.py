"""A method that is a class in the caller's own process, as in a notebook.

No key can cover the cells and variables that such a class uses. So each call gets a small file with
a random token in it, and thereby a key of its own.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args
from uuid import uuid4

from fedduet.core.errors import UserError
from fedduet.core.names import slug
from fedduet.federation.settings import About, MethodSettings

GIVEN: dict[str, tuple[About, type, type]] = {}
"""By the method's name, what its file defines, for as long as the call lasts."""


@contextmanager
def as_file(kind: type, about: About | None) -> Iterator[Path]:
    """The method is named after the class, in small letters."""
    from fedduet.federation.method import Method  # imports torch, which the caller has done

    if not issubclass(kind, Method):
        raise UserError(f"{kind.__name__} is not a subclass of Method.")
    name = slug(kind.__name__)
    GIVEN[name] = about or About(kind.__name__), _settings_of(kind), kind
    try:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, f"{name}.py")
            lines = [
                f"from {__name__} import GIVEN",
                f"ABOUT, Settings, METHOD = GIVEN[{name!r}]",
                f"CALL = {uuid4().hex!r}",
            ]
            file.write_text("\n".join(lines), "utf-8")
            yield file
    finally:
        del GIVEN[name]


def is_in_use(method: str) -> bool:
    return method in GIVEN


def _settings_of(kind: type) -> type:
    """The class in the brackets of `class Mine(Method[Settings])`, or in those of its bases."""
    for ancestor in kind.__mro__:
        for base in vars(ancestor).get("__orig_bases__", ()):
            for argument in get_args(base):
                named = getattr(argument, "__bound__", argument)  # FedAvg has a TypeVar there
                if isinstance(named, type) and issubclass(named, MethodSettings):
                    return named
    return MethodSettings
