"""Methods in the user's own files: finding the code that they import, and importing them."""

import importlib
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from fedduet.core.errors import UserError
from fedduet.core.files import user_path
from fedduet.core.identity import UserCode, UserModule
from fedduet.core.names import slug
from fedduet.core.source_code import (
    METHODS,
    imported_names,
    is_keyed,
    locate,
    module_file,
    parse_file,
    source_hash,
)


def method_files(paths: Iterable[Path]) -> dict[str, Path]:
    """By the name of the method in each. A package's file is its __init__.py."""
    files: dict[str, Path] = {}
    for path in (user_path(path).absolute() for path in paths):
        path = path / "__init__.py" if path.is_dir() else path
        if not (path.is_file() and path.suffix.lower() == ".py"):
            raise UserError(f"own_methods: {path} is not a Python file.")
        name = name_of(path)
        if other := files.get(name) or locate(f"{METHODS}.{name}"):
            raise UserError(f"own_methods: {path} has the name of {other}. Rename it.")
        files[name] = path
    return files


def method_file(method: str, code: UserCode) -> Path:
    module = f"{METHODS}.{method}"
    return code[module].path if code else module_file(module)


def name_of(path: Path) -> str:
    return slug(place_of(path).stem)


def place_of(path: Path) -> Path:
    """A method's file, or its package's folder."""
    return path.parent if path.stem == "__init__" else path


def read_user_code(method: str, files: Mapping[str, Path]) -> UserCode:
    """The method's module, and the user's modules that it imports, directly or not.

    Those are other own methods, or lie beside one, in the working directory or on Python's path.
    Installed libraries are not the user's.
    """
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    on_path = [Path(entry).absolute() for entry in sys.path]
    # Another environment's too, which a .pth file or a cluster's modules put on the path.
    installed += [str(p) for p in on_path if p.name in ("site-packages", "dist-packages")]
    on_path = [folder for folder in on_path if not any(map(folder.is_relative_to, installed))]
    folders = [place_of(path).parent for path in (files[method], *files.values())]
    folders += [Path.cwd(), *on_path]
    methods = {f"{METHODS}.{name}": path for name, path in files.items()}

    def find(name: str) -> Path | None:
        parts = name.split(".")
        if parts[3:] and (top := methods.get(".".join(parts[:3]))):  # within a method's package
            bases = [place_of(top).joinpath(*parts[3:])]
        elif parts[0] in ("fedduet", *sys.stdlib_module_names):
            return methods.get(name)
        else:
            bases = [folder.joinpath(*parts) for folder in folders]
        paths = (path for base in bases for path in (base / "__init__.py", base.with_suffix(".py")))
        return next(filter(Path.is_file, paths), None)

    code: dict[str, UserModule] = {}
    pending = {f"{METHODS}.{method}": files[method]}
    while pending:
        module, path = pending.popitem()
        package = module if path.stem == "__init__" else module.rpartition(".")[0]
        tree = parse_file(path)
        parts = [name.split(".") for name in imported_names(tree, package)]
        named = {package, *(".".join(p[: n + 1]) for p in parts for n in range(len(p)))} - {""}
        shipped = sorted(filter(is_keyed, named))
        code[module] = UserModule(path=path, hash=source_hash(tree), imports=tuple(shipped))
        pending |= {name: file for name in named - set(code) if (file := find(name))}
    return dict(sorted(code.items()))


def reread_user_code(method: str, code: UserCode) -> UserCode:
    """As its files are now."""
    return read_user_code(method, method_files(method_paths(code))) if code else {}


def method_paths(code: UserCode) -> list[Path]:
    """The files of the methods among these modules."""
    return [module.path for name, module in code.items() if name.rpartition(".")[0] == METHODS]


def import_method(method: str, code: UserCode | None = None) -> ModuleType:
    """A method's module. A user's is imported from `code`'s files, anew after an edit."""
    name = f"{METHODS}.{method}"
    if not code:
        return importlib.import_module(name)
    finder = _Finder(code)
    current = [getattr(sys.modules.get(module), "__loader__", None) for module in code]
    if not (name in sys.modules and all(finder.made(loader) for loader in current if loader)):
        forget_user_code(code)
        others = (f for f in sys.meta_path if not (isinstance(f, _Finder) and name in f.code))
        sys.meta_path[:] = [finder, *others]
    return importlib.import_module(name)


def forget_user_code(code: UserCode) -> None:
    """Make the next import run these modules again, and so reset their global variables."""
    for module in code:
        sys.modules.pop(module, None)
        package, _, leaf = module.rpartition(".")
        if package in sys.modules:
            vars(sys.modules[package]).pop(leaf, None)


class _Finder:
    def __init__(self, code: UserCode) -> None:
        self.code, self.texts = code, {m.path: m.path.read_bytes() for m in code.values()}
        for module in code.values():
            if source_hash(self.texts[module.path]) != module.hash:
                raise UserError(
                    f"{module.path} has changed since this work was planned. Call again."
                )

    def made(self, loader: Any) -> bool:
        return isinstance(loader, _Loader) and loader.texts == self.texts

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name in self.code:
            path = self.code[name].path
            return spec_from_file_location(name, path, loader=_Loader(name, path, self.texts))
        inner = [m.path for n, m in self.code.items() if n.rpartition(".")[0] == name != METHODS]
        if not inner:
            return None
        spec = ModuleSpec(name, None, is_package=True)  # a folder without an __init__.py
        spec.submodule_search_locations = [str(inner[0].parent)]
        return spec


class _Loader(SourceFileLoader):
    """Runs the very text that the key was made from."""

    def __init__(self, name: str, path: Path, texts: Mapping[Path, bytes]) -> None:
        super().__init__(name, str(path))
        self.texts = texts

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.texts[Path(self.path)], self.path, "exec")
