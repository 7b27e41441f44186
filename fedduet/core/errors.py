"""The error for anything that a user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class UserError(Exception):
    """Shown without a traceback, so its message names the cause and the cure."""


class Damaged(UserError):
    """A stored file that cannot be read."""

    def __init__(self, path: Path, reason: Exception) -> None:
        super().__init__(f"{path} is damaged ({reason}).")
        self.path, self.reason = path, reason


class Diverged(UserError):
    """A loss or a logit is not finite."""


class Newer(UserError):
    """A stored file in a format that only a later release reads."""


class Stopped(KeyboardInterrupt):
    """SIGTERM. Like Ctrl-C, it passes every handler of ordinary errors."""


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among the `known` ones."""
    choices = sorted(known)
    lowered = {choice.lower(): choice for choice in choices}
    close = get_close_matches(name.lower(), lowered, n=1)
    hint = f" Did you mean {lowered[close[0]]!r}?" if close else ""
    return f"unknown {what} {name!r}.{hint} Choose from: {', '.join(choices) or '(none)'}."
