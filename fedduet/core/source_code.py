"""Reading the package's own modules without importing them, and the fingerprint of their code."""

import ast
import hashlib
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from fedduet import HOMES
from fedduet.core.errors import UserError

ROOT = Path(__file__).resolve().parents[2]
PACKED = ROOT / "fedduet" / "layout"
LAYOUT = PACKED if PACKED.is_dir() else ROOT
"""Where the workflow lies: inside the package in a wheel, and beside it in a checkout."""
METHODS = "fedduet.methods"
_READ: dict[Path, bytes] = {}
"""The package's files as this process first read them. Its keys are made from these."""
DESCRIPTIVE = ("label", "variant_labels", "search", "open_vocabulary", "runs_tower")
"""Arguments of `About` and `Source` that no run reads."""
UNKEYED = frozenset(
    f"fedduet.{module}"
    for module in (
        "backbone.folder", "backbone.tags", "core.compute", "core.errors", "core.files",
        "core.identity", "core.job", "core.names", "core.nvidia", "core.source_code",
        "data.content", "plugins.own_methods", "runs.provenance", "runs.tracking",
        "runs.vetting",
    )
)  # fmt: skip
"""Modules that compute no part of a result. Fingerprints leave them and their imports out."""


def locate(module: str) -> Path | None:
    """The file of a fedduet module; None for any other name."""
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
def module_file(module: str) -> Path:
    if (path := locate(module)) is None:
        raise UserError(f"there is no module {module}.")
    return path


@cache
def submodules(package: str) -> list[str]:
    """The names of the public modules in `package`."""
    names = {path.stem for path in ROOT.joinpath(*package.split(".")).iterdir()}
    public = (name for name in names if name.isidentifier() and not name.startswith("_"))
    return sorted(name for name in public if locate(f"{package}.{name}"))


@cache
def parse(module: str) -> ast.Module:
    path = module_file(module)
    _READ.setdefault(path, path.read_bytes())
    return parse_file(path)


def parse_file(path: Path) -> ast.Module:
    try:
        return ast.parse(read(path), str(path))
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}") from error


def read(path: Path) -> bytes:
    return _READ[path] if path in _READ else path.read_bytes()


def reread() -> bool:
    """Forget what was read if any of it has been edited since, and say whether it has."""
    if edited := any(not path.exists() or path.read_bytes() != _READ[path] for path in _READ):
        _READ.clear()
        for function in (parse, fingerprint, closure, imports, module_hash):
            function.cache_clear()
    return edited


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


@cache
def fingerprint(*modules: str) -> str:
    """A hash of `modules`, and of the keyed modules that they import."""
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


def is_keyed(module: str) -> bool:
    """Whether it is a module of fedduet that can change a result."""
    return module != "fedduet" and module not in UNKEYED and locate(module) is not None


@cache
def imports(module: str) -> list[str]:
    package = module.rpartition(".")[0]
    within = module if module_file(module).stem == "__init__" else package
    named = (package, *imported_names(parse(module), within))
    return list(filter(is_keyed, named))


def imported_names(tree: ast.Module, package: str) -> Iterator[str]:
    """All that may name a module in the import statements of a file in `package`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield source
            for alias in node.names:
                is_public_name = source == "fedduet" and alias.name in HOMES
                yield HOMES[alias.name] if is_public_name else f"{source}.{alias.name}"


@cache
def module_hash(module: str) -> str:
    return source_hash(parse(module))


def source_hash(source: ast.Module | bytes) -> str:
    """Blind to comments, docstrings, layout, labels and messages."""
    tree = ast.parse(source) if isinstance(source, bytes) else source
    return hashlib.sha256(ascii(_plain(tree)).encode()).hexdigest()


def _plain(node: Any) -> Any:
    """A syntax tree as nested lists. Unlike `ast.dump`, this is equal across Python versions."""
    if isinstance(node, list):
        return [_plain(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    node = _without_text(node)
    fields = [(name, _plain(value)) for name, value in sorted(ast.iter_fields(node))]
    return [type(node).__name__, [field for field in fields if field[1] not in (None, [])]]


def _without_text(node: ast.AST) -> ast.AST:
    """Drops the message of a `raise` or a log call, and the DESCRIPTIVE arguments."""

    def bare(call: ast.Call) -> ast.Call:
        worded = call.args and _is_text(call.args[0])
        keywords = [k for k in call.keywords if k.arg not in DESCRIPTIVE]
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
