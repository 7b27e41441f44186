"""The methods of one configuration: every public module of `fedduet.methods`, and the user's."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from fedduet.core.errors import UserError, unknown
from fedduet.core.identity import UserCode
from fedduet.core.source_code import METHODS, submodules
from fedduet.data.schedules import JOINT
from fedduet.plugins.declarations import Declaration, declared
from fedduet.plugins.own_methods import method_files, read_user_code

FULL_TUNING = ("fedavg", "fedprox", "fed_ewc", "fed_lwf")
PEFT = ("fedweit", "fedknow", "fedclip", "fed_cprompt", "powder", "pfedmoap", "moafcl", "fedduet")
"""The paper's methods: those that tune all of CLIP, and those that leave it frozen."""


class Methods:
    """The user's files count as they are when this is made."""

    def __init__(self, own_methods: Iterable[Path] = ()) -> None:
        self.files = method_files(own_methods)
        self._code = {name: read_user_code(name, self.files) for name in self.files}
        self._declared: dict[str, Declaration] = {}
        self.names = sorted([*method_names(), *self.files])

    def user_code(self, method: str) -> UserCode:
        return self._code.get(method, {})

    def declaration(self, method: str) -> Declaration:
        if method not in self.names:
            raise UserError(unknown("method", method, self.names))
        if method not in self.files:
            return declaration(method)
        if method not in self._declared:
            everything = {name: self.user_code(name) for name in self.names}
            self._declared[method] = declared(method, self.user_code(method), everything)
        return self._declared[method]

    def variants(self, method: str) -> dict[str, Mapping[str, Any]]:
        """The settings of each. `joint` has none, since it changes the scenario."""
        return {JOINT: {}, **self.declaration(method).about.variants}

    def is_joint(self, row: str) -> bool:
        """A method's own variant of that name is an ordinary one."""
        method, _, variant = row.partition(":")
        return variant == JOINT and JOINT not in self.declaration(method).about.variants

    def label(self, row: str) -> str:
        """Of METHOD or METHOD:VARIANT in tables. A user's label that is taken gets its name."""
        method, _, variant = row.partition(":")
        about = self.declaration(method).about
        others = (name for name in self.names if name != method) if method in self.files else ()
        shared = any(self._has_label(name, about.label) for name in others)
        notes = [method] if shared else []
        if variant:
            notes.append(about.variant_labels.get(variant, variant))
        return about.label + (f" ({', '.join(notes)})" if notes else "")

    def _has_label(self, method: str, label: str) -> bool:
        try:
            return self.declaration(method).about.label == label
        except UserError:  # it is refused where it is used
            return False


def method_names() -> list[str]:
    """The built-in ones."""
    return submodules(METHODS)


@cache
def declaration(method: str) -> Declaration:
    """Of a built-in method."""
    if method not in method_names():
        raise UserError(unknown("method", method, method_names()))
    return declared(method, {}, {name: {} for name in method_names()})
