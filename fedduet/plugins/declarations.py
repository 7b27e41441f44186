"""Reading a method's `ABOUT` and `Settings` without importing torch into the planning process.

A child process, which runs this module, imports the method and pickles those two by value. The
result is cached under a hash of the method's source, so only an edit costs that import again.
"""

import gc
import json
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle
import pydantic

from fedduet.core.errors import UserError
from fedduet.core.files import atomic, cache_folder, sha256
from fedduet.core.identity import Unit, UserCode, UserModule
from fedduet.core.source_code import METHODS, ROOT, digest, module_file, read
from fedduet.federation.settings import About, MethodSettings
from fedduet.plugins.own_methods import import_method, method_file


@dataclass(frozen=True)
class Declaration:
    about: About
    settings: type[MethodSettings]
    trains: bool
    """Whether any client ever sees a training image."""


def declared(method: str, code: UserCode, others: Mapping[str, UserCode]) -> Declaration:
    """If a child process is needed, it also imports those of the `others` that are not cached."""
    if "torch" in sys.modules:
        return _imported(method, code)
    if found := _cached(method, code):
        return found
    missing = {name: used for name, used in others.items() if not _cache_file(name, used).exists()}
    missing |= {method: code}
    replies = _in_child(missing)
    for name, reply in replies.items():
        if isinstance(reply, bytes):
            # Without a cache, as under a read-only home, planning is only slower.
            with suppress(OSError), atomic(_cache_file(name, missing[name])) as scratch:
                scratch.write_bytes(reply)
    reply = replies[method]
    if isinstance(reply, str):
        raise UserError(reply)
    return pickle.loads(reply)[0]


def _imported(method: str, code: UserCode) -> Declaration:
    path = method_file(method, code)
    try:
        module = import_method(method, code)
    except UserError:
        raise
    except Exception as error:
        files = {str(path), *(str(module.path) for module in code.values())}
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
        place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else path
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error
    about, settings = getattr(module, "ABOUT", None), getattr(module, "Settings", None)
    is_settings = isinstance(settings, type) and issubclass(settings, MethodSettings)
    if not (isinstance(about, About) and settings and is_settings and hasattr(module, "METHOD")):
        raise UserError(
            f"{path} must define ABOUT (an About), Settings (a subclass of MethodSettings) and "
            "METHOD: see docs/adding-a-method.md."
        )
    if not (isinstance(module.METHOD, type) and hasattr(module.METHOD, "has_exchanges")):
        raise UserError(f"{path}: METHOD must be a subclass of Method.")
    kind: Any = module.METHOD
    kind.check_rounds(settings)
    return Declaration(about, settings, kind.has_exchanges())


def _cache_file(method: str, code: UserCode) -> Path:
    modules = Unit((__spec__.name, f"{METHODS}.{method}"), code).hashes()
    texts = [_text_hash(name) for name in modules if name not in code]
    texts += [sha256(module.path) for module in code.values()]
    key = digest([method, texts, sys.version, pydantic.VERSION, cloudpickle.__version__])
    return cache_folder() / "declarations" / f"{key}.pickle"


@cache
def _text_hash(module: str) -> str:
    return digest(read(module_file(module)))


def _data_files(method: str, code: UserCode, about: About) -> list[str]:
    paths = (method_file(method, code).parent / name for name in about.files)
    return [sha256(path) for path in paths if path.is_file()]


def _cached(method: str, code: UserCode) -> Declaration | None:
    try:
        declaration, files = pickle.loads(_cache_file(method, code).read_bytes())
    except (OSError, EOFError, pickle.UnpicklingError):
        return None
    return declaration if files == _data_files(method, code, declaration.about) else None


def _in_child(methods: Mapping[str, UserCode]) -> dict[str, bytes | str]:
    """For each method its pickled declaration, or else the fault."""
    request = {
        name: {module: file.model_dump(mode="json") for module, file in code.items()}
        for name, code in methods.items()
    }
    paths = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    with tempfile.NamedTemporaryFile() as reply:
        child = f"import {__spec__.name} as module; module.answer({reply.name!r})"
        done = subprocess.run(
            [sys.executable, "-P", "-c", child],
            input=json.dumps(request),
            env=os.environ | {"PYTHONPATH": paths},
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise UserError(f"cannot import {', '.join(methods)}:\n{done.stderr[-2000:]}")
        return pickle.loads(Path(reply.name).read_bytes())


def answer(reply: str) -> None:
    """The child's work. The request is on its standard input."""
    gc.set_threshold(200_000)  # importing torch makes millions of lasting objects
    replies: dict[str, bytes | str] = {}
    for method, files in json.load(sys.stdin).items():
        code = {module: UserModule(**file) for module, file in files.items()}
        try:
            declaration = _imported(method, code)
            for kind in declaration.settings.__mro__:  # pickles share them, so all must be whole
                if issubclass(kind, MethodSettings):
                    kind.model_rebuild()
            for name, module in list(sys.modules.items()):
                if name in code or name.startswith(f"{METHODS}."):
                    cloudpickle.register_pickle_by_value(module)
            content = declaration, _data_files(method, code, declaration.about)
            replies[method] = cloudpickle.dumps(content)
        except UserError as error:
            replies[method] = str(error)
    Path(reply).write_bytes(pickle.dumps(replies))
    gc.freeze()
