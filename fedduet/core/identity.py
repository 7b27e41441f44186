"""The identity of code: its fingerprint, or that of earlier code which gave the same results.

`fedduet keep` lists each unit's fingerprint with its identity in a ledger. A fingerprint that is
not listed is its own identity, so an edit repeats exactly the jobs that use it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fedduet.core.files import Format
from fedduet.core.source_code import (
    METHODS,
    ROOT,
    closure,
    digest,
    fingerprint,
    module_file,
    module_hash,
    submodules,
)
from fedduet.core.values import Value

FORMAT = Format("fedduet-identities", 1)
LEDGER = Path(__file__).with_name("identities.json")
TRAIN = "fedduet.runs.train"


class UserModule(Value):
    """A file of the user's, as it was when a job was planned."""

    path: Path
    hash: str
    imports: tuple[str, ...]
    """Those of fedduet's modules."""


UserCode = Mapping[str, UserModule]
"""By module name: a user's method, and the user's modules that it imports. Empty if built in."""


class Entry(NamedTuple):
    fingerprint: str
    identity: str


@dataclass(frozen=True)
class Unit:
    """The code of one kind of job, such as the loop with one method."""

    modules: tuple[str, ...]
    user_code: UserCode = field(default_factory=dict)

    @property
    def name(self) -> str:
        """library, methods.fedprox, sources.cifar100, features, ..."""
        *_, package, module = self.modules[-1].split(".")
        if self == LIBRARY:
            return "library"
        return f"{package}.{module}" if package in ("methods", "sources") else module

    @property
    def identity(self) -> str:
        now = self.fingerprint
        entry = read_ledger(self.ledger).get(self.name) if self.modules else None
        return entry.identity if entry and entry.fingerprint == now else now

    @property
    def fingerprint(self) -> str:
        """A user's method counts fedduet's code by its identity, so an upgrade repeats no run."""
        if not self.user_code:
            return fingerprint(*self.modules)
        below = self.built_on()
        covered = {module for unit in below for module in unit.hashes()}
        rest = sorted(item for item in self.hashes().items() if item[0] not in covered)
        return digest([rest, sorted(unit.identity for unit in below)])

    @property
    def ledger(self) -> Path:
        """That of a user's method lies beside its file."""
        if not self.user_code:
            return LEDGER
        return self.user_code[self.modules[-1]].path.with_suffix(".identity.json")

    def hashes(self) -> dict[str, str]:
        """Of its modules and all that they import."""
        imported = [name for module in self.user_code.values() for name in module.imports]
        shipped = closure(*sorted({*self.modules, *imported} - set(self.user_code)))
        users = {name: module.hash for name, module in self.user_code.items()}
        return {name: module_hash(name) for name in shipped} | users

    def built_on(self) -> list["Unit"]:
        """The library, and the built-in methods whose code or helpers a user's method imports."""
        used = {name for name in self.hashes() if name.startswith(f"{METHODS}.")}
        built_in = [method_unit(name) for name in submodules(METHODS)]
        direct = [unit for unit in built_in if unit.modules[-1] in used]
        helpers = used - {module for unit in direct for module in unit.hashes()}
        return [LIBRARY, *direct, *(unit for unit in built_in if helpers & set(unit.hashes()))]

    def file_name(self, module: str) -> str:
        """As a message shows it. It does not say where a checkout or a user's project lies."""
        if module not in self.user_code:
            return module_file(module).relative_to(ROOT).as_posix()
        path = self.user_code[module].path
        depth = len(module.removeprefix(f"{METHODS}.").split("."))
        if path.stem == "__init__":
            depth += 1
        return "/".join(path.parts[-depth:])

    def files(self) -> dict[str, str]:
        return {self.file_name(module): value for module, value in self.hashes().items()}


LIBRARY = Unit((TRAIN, "fedduet.federation.training", "fedduet.backbone.tuning"))
"""What all methods build on."""


def method_unit(method: str, user_code: UserCode | None = None) -> Unit:
    return Unit((TRAIN, f"{METHODS}.{method}"), user_code or {})


def read_ledger(path: Path) -> Mapping[str, Entry]:
    return _parsed(path, path.read_bytes()) if path.exists() else {}


@lru_cache
def _parsed(path: Path, content: bytes) -> Mapping[str, Entry]:
    with FORMAT.reading(path):
        units = FORMAT.check(path, json.loads(content))["units"]
        return {name: Entry(**entry) for name, entry in units.items()}


def write_ledger(path: Path, entries: Mapping[str, Entry]) -> None:
    FORMAT.write_json(path, {"units": {name: entries[name]._asdict() for name in sorted(entries)}})
