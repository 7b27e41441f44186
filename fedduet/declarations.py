"""Reading a method's `ABOUT` and `Settings` without importing its module, and so without torch.

A method is one file, which imports torch at its top. Planning needs only two of its names, so it
executes just the top-level statements that those names depend on.
"""

import ast
import importlib
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from fedduet.errors import UserError
from fedduet.source_code import METHODS, locate, origin, parse


@cache
def declared(module: str, name: str) -> Any:
    """The value of the top-level `name` in a module of the methods package."""
    statement = _bindings(module).get(name)
    if statement is None:
        raise UserError(f"{locate(module)} must define {name}: see docs/adding-a-method.md.")
    if isinstance(statement, ast.ImportFrom):
        alias = next(a for a in statement.names if name == (a.asname or a.name))
        return _imported(origin(module, statement), alias.name)
    if isinstance(statement, ast.Import):
        alias = next(a for a in statement.names if name == _bound(a))
        if not _is_method_module(alias.name):
            importlib.import_module(alias.name)
        return _module(alias.name if alias.asname else name)

    used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    earlier = {n for n, s in _bindings(module).items() if s.lineno < statement.lineno}
    namespace = {"__name__": module} | {n: declared(module, n) for n in used & earlier}
    exec(compile(ast.Module([statement], []), str(locate(module)), "exec"), namespace)
    return namespace[name]


def defines(module: str, name: str) -> bool:
    return name in _bindings(module)


def forget() -> None:
    declared.cache_clear()
    _bindings.cache_clear()


class _Unimported:
    """Stands for a module of the methods package, or for a package above it."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _imported(self._module, name)


def _is_method_module(module: str) -> bool:
    return module == "fedduet" or f"{module}.".startswith(f"{METHODS}.")


def _module(module: str) -> Any:
    return _Unimported(module) if _is_method_module(module) else importlib.import_module(module)


def _imported(module: str, name: str) -> Any:
    if not _is_method_module(module):
        __import__(module, fromlist=[name])
        return getattr(sys.modules[module], name)
    return _module(f"{module}.{name}") if locate(f"{module}.{name}") else declared(module, name)


@cache
def _bindings(module: str) -> dict[str, ast.stmt]:
    return {name: statement for statement in parse(module).body for name in _binds(statement)}


def _binds(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        yield from map(_bound, statement.names)
    elif isinstance(statement, ast.ClassDef | ast.FunctionDef):
        yield statement.name
    elif isinstance(statement, ast.Assign | ast.AnnAssign):
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        yield from (node.id for node in names if isinstance(node.ctx, ast.Store))


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
