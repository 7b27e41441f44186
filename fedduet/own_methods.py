"""Methods in the user's own files, which then stand in `fedduet.methods` like any other."""

import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

from fedduet import declarations, source_code
from fedduet.declarations import METHODS
from fedduet.errors import UserError
from fedduet.names import slug
from fedduet.registry import declaration
from fedduet.source_code import MOUNTED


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
    if source_code.mount(files):
        declarations.forget()
        declaration.cache_clear()
        for module in [name for name, own in sys.modules.items() if _is_own(own)]:
            del sys.modules[module]
            vars(sys.modules[METHODS]).pop(module.rpartition(".")[2], None)
    if _Loader not in sys.meta_path:
        sys.meta_path.append(_Loader)
    return [module.rpartition(".")[2] for module in files]


def _is_own(module: object) -> bool:
    return isinstance(getattr(module, "__dict__", {}).get("__loader__"), _Loader)


class _Loader(SourceFileLoader):
    """Runs the very code that the key was made from."""

    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        if (path := MOUNTED.get(name)) is None:
            return None
        return spec_from_file_location(name, path, loader=cls(name, str(path)))

    def get_code(self, fullname: str) -> CodeType:
        return compile(source_code.parse(fullname), self.path, "exec")
