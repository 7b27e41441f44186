"""Methods in the user's own files, which then stand in `fedduet.methods` like any other."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

from fedduet import declarations, source_code
from fedduet.errors import UserError
from fedduet.names import slug
from fedduet.registry import declaration
from fedduet.source_code import METHODS, MOUNTED, imported_names


def mount(paths: Iterable[Path]) -> list[str]:
    """Make these the own methods of this process, as their files are now. Returns their names."""
    files: dict[str, Path] = {}
    for path in (path.expanduser().absolute() for path in paths):
        if not (path.is_file() and path.suffix.lower() == ".py"):
            raise UserError(f"own_methods: {path} is not a Python file.")
        module = f"{METHODS}.{slug(path.stem)}"
        if other := files.get(module) or (module not in MOUNTED and source_code.locate(module)):
            raise UserError(f"own_methods: {path} has the name of {other}. Rename it.")
        files[module] = path
    if source_code.mount(files | _neighbours(files)):
        declarations.forget()
        declaration.cache_clear()
        for module in [name for name, own in sys.modules.items() if _is_own(own)]:
            del sys.modules[module]
            if module.startswith(METHODS):
                vars(sys.modules[METHODS]).pop(module.rpartition(".")[2], None)
    if _Loader not in sys.meta_path:
        sys.meta_path.insert(0, _Loader)
    return [module.rpartition(".")[2] for module in files]


def method_files() -> list[Path]:
    return [path for module, path in MOUNTED.items() if module.startswith(f"{METHODS}.")]


def _neighbours(methods: Mapping[str, Path]) -> dict[str, Path]:
    """The user's other modules that these import, directly or not. Installed ones are not.

    They lie beside the method, in the working directory or on Python's path.
    """
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    on_path = [Path(entry).absolute() for entry in sys.path]
    on_path = [folder for folder in on_path if not any(map(folder.is_relative_to, installed))]
    folders = [*(path.parent for path in methods.values()), Path.cwd(), *on_path]
    found: dict[str, Path] = {}
    pending = list(methods.items())
    while pending:
        module, path = pending.pop()
        package = module if path.stem == "__init__" else module.rpartition(".")[0]
        try:
            tree = ast.parse(path.read_bytes(), str(path))
        except SyntaxError as error:
            raise UserError(f"{path}, line {error.lineno}: {error.msg}") from error
        for parts in (name.split(".") for name in imported_names(tree, package)):
            if parts[0] == "fedduet" or parts[0] in sys.stdlib_module_names:
                continue
            for name in (".".join(parts[: n + 1]) for n in range(len(parts))):
                bases = (folder.joinpath(*name.split(".")) for folder in folders)
                files = (
                    p for base in bases for p in (base / "__init__.py", base.with_suffix(".py"))
                )
                if name not in found and (file := next(filter(Path.is_file, files), None)):
                    found[name] = file
                    pending.append((name, file))
    return found


def _is_own(module: object) -> bool:
    return isinstance(getattr(module, "__dict__", {}).get("__loader__"), _Loader)


class _Loader(SourceFileLoader):
    """Runs the very code that the key was made from."""

    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        if (path := MOUNTED.get(name)) is None:
            inner = [(m, p) for m, p in MOUNTED.items() if m.rpartition(".")[0] == name]
            if name == METHODS or not inner:
                return None
            spec = ModuleSpec(name, None, is_package=True)  # a folder without an __init__.py
            spec.submodule_search_locations = [str(inner[0][1].parent)]
            return spec
        return spec_from_file_location(name, path, loader=cls(name, str(path)))

    def get_code(self, fullname: str) -> CodeType:
        return compile(source_code.parse(fullname), self.path, "exec")
