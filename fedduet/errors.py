"""The error for anything that a user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Shown without a traceback, so its message names the cause and the cure."""


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among the `known` ones."""
    choices = sorted(known)
    close = get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"unknown {what} {name!r}.{hint} Choose from: {', '.join(choices) or '(none)'}."
