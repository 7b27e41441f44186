"""Reading the package's own modules without importing them, and the fingerprint of their code."""

import ast
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from fedduet.errors import UserError

ROOT = Path(__file__).resolve().parent.parent
MOUNTED: dict[str, Path] = {}
"""Modules whose files lie outside the package."""
_READ: dict[Path, bytes] = {}


def locate(module: str) -> Path | None:
    """The file of a fedduet module; None for any other name."""
    if module in MOUNTED:
        return MOUNTED[module]
    parts = module.split(".")
    if parts[0] != "fedduet":
        return None
    base = ROOT.joinpath(*parts)
    for path in (base / "__init__.py", base.with_suffix(".py")):
        # By listing, since a file system that ignores case would take `Settings` for settings.py.
        if path.is_file() and path in path.parent.iterdir():
            return path
    return None


def submodules(package: str) -> list[str]:
    """The names of the public modules in `package`."""
    names = {path.stem for path in ROOT.joinpath(*package.split(".")).iterdir()}
    names |= {module.removeprefix(f"{package}.") for module in MOUNTED}
    public = (name for name in names if name.isidentifier() and not name.startswith("_"))
    return sorted(name for name in public if locate(f"{package}.{name}"))


@cache
def parse(module: str) -> ast.Module:
    path = locate(module)
    if path is None:
        raise UserError(f"there is no module {module}.")
    try:
        return ast.parse(_READ.setdefault(path, path.read_bytes()), str(path))
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}") from error


def reread() -> bool:
    """Forget what was read if any of it has been edited since, and say whether it has."""
    if edited := any(map(_edited, _READ)):
        _forget(list(_READ))
    return edited


def mount(modules: Mapping[str, Path]) -> bool:
    """Replace `MOUNTED`, and say whether that changed any code."""
    if changed := modules != MOUNTED or any(map(_edited, MOUNTED.values())):
        _forget(MOUNTED.values())
        MOUNTED.clear()
        MOUNTED.update(modules)
    return changed


def _edited(path: Path) -> bool:
    return path in _READ and not (path.exists() and path.read_bytes() == _READ[path])


def _forget(paths: Iterable[Path]) -> None:
    for path in paths:
        _READ.pop(path, None)
    for function in (parse, fingerprint, _imports, _hash):
        function.cache_clear()


def origin(module: str, statement: ast.ImportFrom) -> str:
    """The absolute name of the module that `statement`, standing in `module`, imports from."""
    path = locate(module)
    package = module if path and path.name == "__init__.py" else module.rpartition(".")[0]
    return resolve_name("." * statement.level + (statement.module or ""), package)


@cache
def fingerprint(*modules: str) -> str:
    """A hash of `modules` and all that they import from fedduet, blind to comments and layout."""
    found: set[str] = set()
    pending = list(modules)
    while pending:
        if (module := pending.pop()) not in found:
            found.add(module)
            pending.extend(_imports(module))
    return hashlib.sha256(repr([(m, _hash(m)) for m in sorted(found)]).encode()).hexdigest()


@cache
def _imports(module: str) -> list[str]:
    def named() -> Iterator[str]:
        yield module.rpartition(".")[0]
        for node in ast.walk(parse(module)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield (source := origin(module, node))
                yield from (f"{source}.{alias.name}" for alias in node.names)

    return [name for name in named() if locate(name)]


@cache
def _hash(module: str) -> str:
    return hashlib.sha256(ascii(_plain(parse(module))).encode()).hexdigest()


def _plain(node: Any) -> Any:
    """A syntax tree as nested lists. Unlike `ast.dump`, this is equal across Python versions."""
    if isinstance(node, list):
        return [_plain(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _plain(value)) for name, value in sorted(ast.iter_fields(node))]
    return [type(node).__name__, [field for field in fields if field[1] not in (None, [])]]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
