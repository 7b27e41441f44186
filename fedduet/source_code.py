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
METHODS = "fedduet.methods"
MOUNTED: dict[str, Path] = {}
"""The user's methods, and the user's other modules that those import."""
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


@cache
def submodules(package: str) -> list[str]:
    """The names of the public modules in `package`."""
    names = {path.stem for path in ROOT.joinpath(*package.split(".")).iterdir()}
    names |= {m.removeprefix(f"{package}.") for m in MOUNTED if m.startswith(f"{package}.")}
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


def read(path: Path) -> bytes:
    """A file as it was when the keys were made from it."""
    return _READ.get(path) or path.read_bytes()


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
    for function in (parse, fingerprint, closure, imports, module_hash, submodules):
        function.cache_clear()


def origin(module: str, statement: ast.ImportFrom) -> str:
    """The absolute name of the module that `statement`, standing in `module`, imports from."""
    path = locate(module)
    package = module if path and path.name == "__init__.py" else module.rpartition(".")[0]
    return resolve_name("." * statement.level + (statement.module or ""), package)


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


@cache
def fingerprint(*modules: str) -> str:
    """A hash of `modules` and all that they import from fedduet or from the user."""
    return digest([(module, module_hash(module)) for module in closure(*modules)])


@cache
def closure(*modules: str) -> list[str]:
    found: set[str] = set()
    pending = list(modules)
    while pending:
        if (module := pending.pop()) not in found:
            found.add(module)
            pending.extend(imports(module))
    return sorted(found)


@cache
def imports(module: str) -> list[str]:
    package = module.rpartition(".")[0]
    path = locate(module)
    within = module if path and path.name == "__init__.py" else package
    return [name for name in (package, *imported_names(parse(module), within)) if locate(name)]


def imported_names(tree: ast.Module, package: str) -> Iterator[str]:
    """All that may name a module in the import statements of a file in `package`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            yield (source := resolve_name("." * node.level + (node.module or ""), package))
            yield from (f"{source}.{alias.name}" for alias in node.names)


@cache
def module_hash(module: str, with_text: bool = False) -> str:
    """Blind to comments, docstrings and layout, and unless asked to labels and messages."""
    return source_hash(parse(module), with_text)


def source_hash(source: ast.Module | bytes, with_text: bool = False) -> str:
    tree = ast.parse(source) if isinstance(source, bytes) else source
    return hashlib.sha256(ascii(_plain(tree, with_text)).encode()).hexdigest()


def _plain(node: Any, with_text: bool) -> Any:
    """A syntax tree as nested lists. Unlike `ast.dump`, this is equal across Python versions."""
    if isinstance(node, list):
        return [_plain(item, with_text) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    node = node if with_text else _without_text(node)
    fields = [(name, _plain(value, with_text)) for name, value in sorted(ast.iter_fields(node))]
    return [type(node).__name__, [field for field in fields if field[1] not in (None, [])]]


def _without_text(node: ast.AST) -> ast.AST:
    """Drops the message of a `raise` or a log call, and the label of an `About` or a `Source`."""

    def bare(call: ast.Call) -> ast.Call:
        worded = call.args and _is_text(call.args[0])
        keywords = [k for k in call.keywords if k.arg not in ("label", "variant_labels")]
        return ast.Call(call.func, call.args[1:] if worded else call.args, keywords)

    if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
        return ast.Raise(bare(node.exc), node.cause)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
        name = node.func.id if isinstance(node.func, ast.Name) else node.func.attr
        logs = name in ("info", "warning", "error") and ast.unparse(node.func) == f"log.{name}"
        if logs or name in ("About", "Source"):
            return bare(node)
    return node


def _is_text(node: ast.AST) -> bool:
    constant = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return constant or isinstance(node, ast.JoinedStr)


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
