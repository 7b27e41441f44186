"""The methods: every public module of `fedduet.methods`."""

from dataclasses import dataclass
from functools import cache

from fedduet.declarations import declared, defines
from fedduet.errors import UserError, unknown
from fedduet.federation.settings import About, MethodSettings
from fedduet.source_code import METHODS, locate, submodules


@dataclass(frozen=True)
class Declaration:
    about: About
    settings: type[MethodSettings]


def method_names() -> list[str]:
    return submodules(METHODS)


@cache
def declaration(method: str) -> Declaration:
    if method not in (known := method_names()):
        raise UserError(unknown("method", method, known))
    module = f"{METHODS}.{method}"
    about, settings = declared(module, "ABOUT"), declared(module, "Settings")
    if not (
        isinstance(about, About)
        and isinstance(settings, type)
        and issubclass(settings, MethodSettings)
        and defines(module, "METHOD")
    ):
        raise UserError(
            f"{locate(module)} must define ABOUT (an About), Settings (a subclass of "
            "MethodSettings) and METHOD: see docs/adding-a-method.md."
        )
    return Declaration(about, settings)


def row_label(row: str) -> str:
    """The name of METHOD or METHOD:VARIANT in tables."""
    method, _, variant = row.partition(":")
    about = declaration(method).about
    return about.label + (f" ({about.variant_labels.get(variant, variant)})" if variant else "")
