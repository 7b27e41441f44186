"""Jinja2 for LaTeX, in which every inserted value is escaped and so stays text."""

import unicodedata
from pathlib import Path
from typing import Any

import jinja2

GREEK = {
    "α": "alpha",
    "β": "beta",
    "γ": "gamma",
    "ζ": "zeta",
    "η": "eta",
    "λ": "lambda",
    "μ": "mu",
    "σ": "sigma",
}
REPLACEMENTS = {
    **{c: rf"\{c}" for c in "&%$#_{}"},
    **{c: f"{{{c}}}" for c in "[]*-`"},  # after \\ or beside their like, these would be syntax
    **{letter: rf"$\{name}$" for letter, name in GREEK.items()},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "§": r"$^\S$",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    "−": "$-$",
    "–": "--",
}
LETTERS = "àáâãäåæçèéêëìíîïñòóôõöøùúûüýÿßćčěłńňřśšźżž"
"""The letters beyond ASCII that pdflatex sets with no further package."""


class Verbatim(str):
    """LaTeX that a template inserts as it stands."""


def escape(value: Any) -> str:
    """`value` as LaTeX text. A character that pdflatex cannot set appears as its code point."""
    if isinstance(value, Verbatim):
        return value
    text = unicodedata.normalize("NFC", " ".join(str(value).split()))
    return "".join(_character(c, text[i + 1 : i + 2]) for i, c in enumerate(text))


def _character(c: str, following: str) -> str:
    if c == "-" and following != "-":
        return c
    if c in REPLACEMENTS:
        return REPLACEMENTS[c]
    known = " " <= c <= "~" or c in LETTERS + LETTERS.upper()
    return c if known else f"{{[U+{ord(c):04X}]}}"


def template(name: str) -> jinja2.Template:
    """Templates write values as << x >> and statements as <% … %>, since LaTeX owns the braces."""
    environment = jinja2.Environment(
        block_start_string="<%",
        block_end_string="%>",
        variable_start_string="<<",
        variable_end_string=">>",
        comment_start_string="<#",
        comment_end_string="#>",
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
        finalize=escape,
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    )
    return environment.get_template(name)
